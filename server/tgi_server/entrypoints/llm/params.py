"""`SamplingParams`, and the request to an `AsyncLLM` that they stand for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_type_hints

import msgspec

from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.beams import check_beam_fields
from tgi_server.frontend.image_fetcher import MarkedPrompt
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.sampling import sampling_fields
from tgi_server.frontend.structured_output.formats import OpenAIFields, requested_grammar
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Beams

_GRAMMAR_FIELDS = ("json_schema", "regex", "structured_outputs", "guided_decoding")
_MAX_BEST_OF = 1024


class StructuredOutputsParams(msgspec.Struct, forbid_unknown_fields=True):
    """vLLM's way to constrain an answer: give one of the first four fields."""

    json: dict[str, Any] | str | None = None
    regex: str | None = None
    choice: list[str] | None = None
    json_object: bool | None = None
    disable_additional_properties: bool | None = None
    # These have no effect.
    disable_any_whitespace: bool | None = None
    disable_fallback: bool | None = None
    backend: str | None = None
    # These are read only to be refused.
    grammar: str | None = None
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


GuidedDecodingParams = StructuredOutputsParams  # its name in earlier releases of vLLM


# It can be changed, since programs for vLLM set its fields after they have made it.
@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """How to answer a prompt. The names and defaults are vLLM's, and docs/library.md describes them."""

    n: int = 1
    best_of: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    typical_p: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    detokenize: bool = True
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as with vLLM's fast tokenizers, none are ever added
    ignore_eos: bool = False
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    structured_outputs: StructuredOutputsParams | None = None
    guided_decoding: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None
    adapter_id: str | None = None
    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    def __post_init__(self) -> None:
        for name, kind in _TYPES.items():
            value = getattr(self, name)
            try:
                # numpy's and torch's numbers and arrays are taken as plain ones.
                plain = value.tolist() if hasattr(value, "tolist") else value
                setattr(self, name, msgspec.convert(plain, kind, str_keys=True))
            except msgspec.ValidationError as error:
                raise ValidationError(f"`{name}` cannot be used: {error}") from None
        if not 1 <= self.n <= _generated_count(self) <= _MAX_BEST_OF:
            raise ValidationError(f"`n` must be at least 1, and `best_of` from `n` to {_MAX_BEST_OF}")
        if (given := [name for name in _GRAMMAR_FIELDS if getattr(self, name) is not None])[1:]:
            raise ValidationError(f"`{given[0]}` and `{given[1]}` cannot go together: give one")
        if self.stop and not self.detokenize:
            raise ValidationError("`stop` needs text: leave it out, or set `detokenize`")
        check_beam_fields(
            (field.name for field in fields(self) if getattr(self, field.name) != field.default),
            uses_beams=self.use_beam_search,
            temperature=self.temperature,
            length_penalty=self.length_penalty,
        )

    def clone(self) -> "SamplingParams":
        """Returns a copy, whose fields have been checked again."""
        return replace(self)


_TYPES = get_type_hints(SamplingParams)


def _generated_count(params: SamplingParams) -> int:
    return params.n if params.best_of is None else params.best_of


def new_generation(
    llm: AsyncLLM, prompt: Prompt | MarkedPrompt, params: SamplingParams, default_seed: int
) -> Generation:
    """Returns the request that `params` describe. `default_seed` counts if they have no seed."""
    dialect = Dialect(
        unknown_adapter="`adapter_id` must be one of `lora_adapters`, which are {names}",
        isolates_failures=True,
    )
    return llm.generate([prompt], _options(params.clone(), default_seed), dialect)


def _grammar(params: SamplingParams) -> Grammar | None:
    if (schema := params.json_schema) is not None:
        return Grammar("json", schema if isinstance(schema, str) else json.dumps(schema), "json_schema")
    if params.regex is not None:
        return Grammar("regex", params.regex, "regex")
    if (outputs := params.structured_outputs or params.guided_decoding) is not None:
        return requested_grammar(OpenAIFields(structured_outputs=msgspec.structs.asdict(outputs)))
    return None


def _options(params: SamplingParams, default_seed: int) -> Options:
    beams = None
    if params.use_beam_search:
        stopping = str(params.early_stopping).lower()
        width = _generated_count(params)
        beams = Beams(width=width, length_penalty=params.length_penalty, early_stopping=stopping)
    return Options(
        **sampling_fields(
            params,
            temperature=0.0 if beams else params.temperature,
            seed=default_seed if params.seed is None else params.seed,
        ),
        max_new_tokens=params.max_tokens,
        min_tokens=params.min_tokens,
        n=params.n,
        best_of=params.best_of,
        beams=beams,
        adapter_id=params.adapter_id,
        stop=(params.stop,) if isinstance(params.stop, str) else tuple(params.stop or ()),
        stop_token_ids=tuple(params.stop_token_ids or ()),
        stop_mode="include" if params.include_stop_str_in_output else "exclude",
        add_special_tokens=params.add_special_tokens,
        detokenize=params.detokenize,
        skip_special_tokens=params.skip_special_tokens,
        cache_salt=params.cache_salt,
        top_n_tokens=params.logprobs,
        prompt_top_n_tokens=params.prompt_logprobs,
        truncate=params.truncate_prompt_tokens,
        score_prompt=params.prompt_logprobs is not None,
        ignore_eos=params.ignore_eos,
        logit_bias=params.logit_bias,
        allowed_token_ids=tuple(params.allowed_token_ids or ()),
        bad_words=tuple(params.bad_words or ()),
        thinking_token_budget=params.thinking_token_budget,
        grammar=_grammar(params),
    )
