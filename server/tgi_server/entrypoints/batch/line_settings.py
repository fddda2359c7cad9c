"""Reads the generation settings on a line of a `batch` file, under our names, OpenAI's, vLLM's or TGI's."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tgi_server.entrypoints.llm.params import SamplingParams
from tgi_server.entrypoints.llm.prompts import read_chat_settings
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.request_fields import NEUTRAL_VALUES, refuse_unused_fields
from tgi_server.frontend.structured_output.formats import OpenAIFields, requested_grammar
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.adapters import names_adapter
from tgi_server.protocol.errors import ValidationError

_PARAMS = frozenset(field.name for field in dataclasses.fields(SamplingParams))
_ALIASES = {
    "max_completion_tokens": "max_tokens",
    "max_new_tokens": "max_tokens",
    "top_logprobs": "logprobs",
    "top_n_tokens": "logprobs",
    "truncate": "truncate_prompt_tokens",
}
_TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "guideline")
_CHAT_FIELDS = (
    *(*_TEMPLATE_FIELDS, "add_generation_prompt", "continue_final_message"),
    *("tools", "tool_choice", "parallel_tool_calls", "tool_prompt"),
)


class _OtherFields(OpenAIFields, frozen=True, kw_only=True):
    do_sample: bool | None = None


_USED = _PARAMS | _ALIASES.keys() | {*_OtherFields.__struct_fields__, *_CHAT_FIELDS}
# A line's other fields change nothing, and are copied to its result.
SETTING_NAMES = _USED | NEUTRAL_VALUES.keys()


class LineSettings(NamedTuple):
    params: SamplingParams
    chat_fields: dict[str, Any]

    def apply_to(self, prompt: Prompt) -> Prompt:
        """Returns the prompt with the line's tools and its settings for the chat template."""
        settings = read_chat_settings(self.chat_fields)
        if isinstance(prompt, Chat):
            return replace(settings, messages=prompt.messages)
        if self.chat_fields.keys() & _TEMPLATE_FIELDS:
            raise ValidationError(
                "`chat_template_kwargs`, `reasoning_effort` and `guideline` need `messages`, not `prompt`"
            )
        return prompt


def read_line_settings(
    fields: Mapping[str, Any], defaults: Mapping[str, Any], adapters: Collection[str]
) -> LineSettings:
    """Reads a line's fields, which have no nulls. `defaults` holds fields of `SamplingParams`."""
    refuse_unused_fields(fields, _USED)
    try:
        others = msgspec.convert({name: fields[name] for name in fields if name not in _PARAMS}, _OtherFields)
    except msgspec.ValidationError as error:
        raise ValidationError(str(error).replace("`$.", "`")) from None
    params = {name: fields[name] for name in _PARAMS & fields.keys()}
    # OpenAI's chat says only whether, and gives the count in `top_logprobs`.
    if isinstance(wanted := params.get("logprobs"), bool):
        params["logprobs"] = fields.get("top_logprobs", 0) if wanted else None
    for name, param_name in _ALIASES.items():
        if name in fields and params.setdefault(param_name, fields[name]) not in (None, fields[name]):
            raise ValidationError(f"`{name}` and `{param_name}` differ: keep one")
    if others.do_sample is not None:
        params.setdefault("temperature", (defaults.get("temperature") or 1.0) if others.do_sample else 0.0)
    if (grammar := requested_grammar(others)) is not None:
        if param_names := params.keys() & {"json_schema", "regex"}:
            raise ValidationError(f"`{grammar.field}` and `{min(param_names)}` cannot both be set")
        params["json_schema" if grammar.kind == "json" else "regex"] = grammar.source
    # As over HTTP, `model` chooses an adapter if it names one.
    if isinstance(model := fields.get("model"), str) and names_adapter(model, adapters):
        params.setdefault("adapter_id", model)
    chat_fields = {name: fields[name] for name in _CHAT_FIELDS if name in fields}
    return LineSettings(SamplingParams(**{**defaults, **params}), chat_fields)
