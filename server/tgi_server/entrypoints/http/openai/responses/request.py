"""Reads the body of a Responses request as a chat and its options."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

from tgi_server.entrypoints.http.bodies import refuse_fields
from tgi_server.entrypoints.http.openai.responses.items import read_items, text_of
from tgi_server.entrypoints.http.openai.responses.schema import (
    Item,
    ItemPart,
    ReasoningConfig,
    ResponsesRequest,
    ResponseTool,
    ResponseToolChoice,
)
from tgi_server.entrypoints.http.turns import Content, ImageLink, Turns, unsupported_type
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.chat.template import SYSTEM_ROLES
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.sampling import sampling_fields
from tgi_server.frontend.tool_calls.tool_set import ToolError, ToolSet, validate_tools
from tgi_server.protocol.errors import ValidationError

DIALECT = Dialect(
    prompt_field="input",
    length_field="max_output_tokens",
    top_n_field="top_logprobs",
    min_new_tokens=1,
    uses_generation_config=True,
)

_REFUSED = {
    "background": "leave it out, and set `stream` to follow a long answer",
    "conversation": "send `previous_response_id`, or the whole history as `input`",
    "prompt": "send the prompt's text as `instructions`",
    "context_management": "shorten the history in the client",
}


def read_request(
    body: ResponsesRequest, items: Sequence[Item] | None = None
) -> tuple[Chat, Options, Dialect]:
    """Returns what `AsyncLLM` needs. `items` is the whole conversation, where a store has supplied some."""
    refuse_fields(body, _REFUSED)
    if body.truncation == "auto":
        raise ValidationError("`truncation` of `auto` is not supported: shorten the history in the client")
    reasoning = body.reasoning or ReasoningConfig()
    if reasoning.mode not in (None, "standard"):
        raise ValidationError("`reasoning.mode` other than `standard` is not supported: leave it out")
    if items is None:
        refuse_fields(body, {"previous_response_id": "send the whole history as `input`"})
        items = list(read_items(body.input, lambda _: None))
    chat = Chat(
        _turns(body.instructions, items).messages(),
        _tools(body),
        body.chat_template_kwargs or {},
        add_generation_prompt=True,  # as at OpenAI, a final assistant message is not continued
        reasoning_effort=reasoning.effort,
    )
    if not chat.messages:
        raise ValidationError("`input` cannot be empty")
    options = Options(
        **sampling_fields(body),
        max_new_tokens=body.max_output_tokens,
        stop=tuple(filter(None, (body.stop,) if isinstance(body.stop, str) else body.stop or ())),
        ignore_eos=bool(body.ignore_eos),
        top_n_tokens=body.top_logprobs,
        thinking_token_budget=body.thinking_token_budget,
        grammar=_grammar(body),
        cache_salt=body.cache_salt,
        priority=body.priority or 0,
        model=body.model,
    )
    return chat, options, DIALECT


def full_name(namespace: str | None, name: str | None) -> str:
    """Returns the name by which the model knows a function, as chat templates have no namespaces."""
    return f"{namespace}__{name or ''}" if namespace else name or ""


def _turns(instructions: str | None, items: Iterable[Item]) -> Turns:
    turns = Turns()
    if instructions:
        turns.add_system([instructions])
    for item in items:
        if item.type == "reasoning":
            turns.add_thinking(text_of(item.content))
        elif item.type == "function_call":
            turns.add_call(item.call_id or "", full_name(item.namespace, item.name), item.arguments or "")
        elif item.type == "function_call_output":
            turns.add_result(item.call_id or "", _content(item.output))
        elif item.role in SYSTEM_ROLES:
            turns.add_system(_content(item.content))
        else:
            turns.add(item.role or "user", _content(item.content))
    return turns


def _content(content: str | list[ItemPart] | None) -> list[Content]:
    if isinstance(content, str):
        return [content]
    return [
        part.text or "" if part.image_url is None else ImageLink(part.image_url) for part in content or ()
    ]


def _tools(body: ResponsesRequest) -> ToolSet | None:
    functions = [
        each for at, tool in enumerate(body.tools or ()) for each in _functions(tool, f"tools[{at}]")
    ]
    choice = body.tool_choice or "auto"
    if choice == "none" or (choice == "auto" and not functions):
        return None
    parallel = body.parallel_tool_calls is not False
    if isinstance(choice, str):
        return validate_tools(functions, required=choice == "required", parallel=parallel)
    if choice.type == "allowed_tools":
        only = list(map(_chosen_name, choice.tools or ()))
        return validate_tools(functions, only=only, required=choice.mode == "required", parallel=parallel)
    return validate_tools(functions, only=[_chosen_name(choice)], required=True, parallel=False)


def _functions(tool: ResponseTool, field: str, group: ResponseTool | None = None) -> Iterator[dict[str, Any]]:
    if tool.type not in ("function", "namespace") or (group and tool.type == "namespace"):
        raise unsupported_type(field, tool.type, "a tool of type `function`, which the client runs")
    if not tool.name:
        raise ToolError(f"`{field}.name` is required, beside `type`")
    if tool.type == "namespace":
        for at, member in enumerate(tool.tools or ()):
            yield from _functions(member, f"{field}.tools[{at}]", tool)
        return
    # A namespace's description is shown once, with its first function.
    shared = group.description if group and group.tools and tool is group.tools[0] else None
    function = {
        "name": full_name(group.name if group else None, tool.name),
        "description": "\n\n".join(filter(None, (shared, tool.description))) or None,
        "parameters": tool.parameters,
        "strict": tool.strict,
    }
    yield {"type": "function", "function": function}


def _chosen_name(choice: ResponseToolChoice) -> str:
    if choice.type != "function" or choice.name is None:
        raise ToolError('`tool_choice` must name a function, as in {"type": "function", "name": "set_lamp"}')
    return full_name(choice.namespace, choice.name)


def _grammar(body: ResponsesRequest) -> Grammar | None:
    spec = body.text.format if body.text else None
    if spec is None or spec.type == "text":
        return None
    if spec.type == "json_schema" and (spec.schema is None or spec.name is None):
        raise ValidationError("`text.format` of type `json_schema` needs `name` and `schema`, beside `type`")
    schema = (spec.type == "json_schema" and spec.schema) or {"type": "object"}
    return Grammar("json", msgspec.json.encode(schema).decode(), "text.format")
