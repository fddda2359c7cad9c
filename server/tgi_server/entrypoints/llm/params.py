"""`SamplingParams`, and the request to an `AsyncLLM` that they stand for."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, get_type_hints

import msgspec

from tgi_server.frontend.async_llm import AsyncLLM, Generation
from tgi_server.frontend.options import Dialect, Grammar, Options
from tgi_server.frontend.sampling import sampling_fields
from tgi_server.frontend.validation import Prompt
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Beams

_BEAM_ONLY = ("length_penalty", "early_stopping")
_ALLOWED_WITH_BEAMS = (
    *("n", "best_of", "use_beam_search", "max_tokens", "ignore_eos", "truncate_prompt_tokens"),
    *("temperature", "seed", "adapter_id", "add_special_tokens", "cache_salt"),
)
_MAX_BEST_OF = 1024


@dataclass(frozen=True, kw_only=True)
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
                object.__setattr__(self, name, msgspec.convert(plain, kind, str_keys=True))
            except msgspec.ValidationError as error:
                raise ValidationError(f"`{name}` cannot be used: {error}") from None
        if not 1 <= self.n <= _generated_count(self) <= _MAX_BEST_OF:
            raise ValidationError(f"`n` must be at least 1, and `best_of` from `n` to {_MAX_BEST_OF}")
        if self.json_schema is not None and self.regex is not None:
            raise ValidationError("`json_schema` and `regex` cannot go together: give one")
        changed = [field.name for field in fields(self) if getattr(self, field.name) != field.default]
        for name in changed:
            if self.use_beam_search and name not in _BEAM_ONLY + _ALLOWED_WITH_BEAMS:
                raise ValidationError(f"`{name}` cannot go with `use_beam_search`: leave it out")
            if not self.use_beam_search and name in _BEAM_ONLY:
                raise ValidationError(f"`{name}` needs `use_beam_search`")
        if self.use_beam_search and (self.temperature not in (0, 1) or not abs(self.length_penalty) <= 32):
            raise ValidationError("beam search takes no `temperature`, and a `length_penalty` from -32 to 32")


_TYPES = get_type_hints(SamplingParams)


def _generated_count(params: SamplingParams) -> int:
    return params.n if params.best_of is None else params.best_of


def new_generation(llm: AsyncLLM, prompt: Prompt, params: SamplingParams, default_seed: int) -> Generation:
    """Returns the request that `params` describe. `default_seed` counts if they have no seed."""
    dialect = Dialect(
        unknown_adapter="`adapter_id` must be one of `lora_adapters`, which are {names}",
        min_new_tokens=int(params.use_beam_search),
        isolates_failures=True,
    )
    return llm.generate([prompt], _options(params, default_seed), dialect)


def _options(params: SamplingParams, default_seed: int) -> Options:
    schema, grammar = params.json_schema, None
    if schema is not None:
        grammar = Grammar("json", schema if isinstance(schema, str) else json.dumps(schema), "json_schema")
    elif params.regex is not None:
        grammar = Grammar("regex", params.regex, "regex")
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
        cache_salt=params.cache_salt,
        top_n_tokens=max(params.logprobs or 0, params.prompt_logprobs or 0, key=abs),
        truncate=params.truncate_prompt_tokens,
        score_prompt=params.prompt_logprobs is not None,
        ignore_eos=params.ignore_eos,
        logit_bias=params.logit_bias,
        allowed_token_ids=tuple(params.allowed_token_ids or ()),
        bad_words=tuple(params.bad_words or ()),
        grammar=grammar,
    )
