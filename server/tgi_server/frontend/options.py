"""What a user asks for, before it is checked."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct


class Grammar(Struct, frozen=True):
    kind: Literal["regex", "json", "lark"]
    source: str  # a pattern, a JSON schema as text, or llguidance's Lark
    field: str = "grammar"  # what a message calls it
    closed: bool = False  # as in TGI, an object with `properties` has no other key unless it says so


class Options(Struct, frozen=True, kw_only=True):
    """None means that the user gave no value."""

    max_new_tokens: int | None = None  # None fills the context
    temperature: float = 0.0  # 0 is greedy
    top_k: int | None = None
    top_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    seed: int | None = None  # None draws one
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    include_stop: bool = False  # the stop string or token stays in the answer
    top_n_tokens: int | None = None
    truncate: int | None = None  # keeps the end of the prompt
    add_special_tokens: bool | None = None  # None adds them to text, and not to a rendered chat
    cache_salt: str | None = None  # requests share cached prefixes only under the same salt
    score_prompt: bool = False
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    watermark: bool = False
    grammar: Grammar | None = None
    adapter_id: str | None = None
    model: str | None = None  # OpenAI's way to name an adapter


class Dialect(Struct, frozen=True, kw_only=True):
    """Where the APIs disagree: what a message calls a field, and a few rules."""

    prompt_field: str = "prompt"
    length_field: str = "max_tokens"
    top_n_field: str = "logprobs"
    truncate_field: str = "truncate_prompt_tokens"
    min_new_tokens: int = 0
    # OpenAI and vLLM take values that TGI refuses: `top_p` of 0 or 1, `typical_p` of 1, `top_k` of 0 or -1,
    # a negative seed, and -1 to truncate to what fits.
    accepts_open_filters: bool = True
    keep_stop: bool = False  # the token that completes a stop string stays in the answer
    text_is_ids: bool = False  # a prompt's text is comma-separated token ids
