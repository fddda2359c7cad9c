"""What a request asks for, before it is validated, and the rules in which the APIs differ."""

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from tgi_server.frontend.sampling import SamplingFields
from tgi_server.protocol.messages import Beams

# What stays in the answer of the stop string or token that ends it: nothing (OpenAI), the match itself
# (vLLM's `include_stop_str_in_output`), or the whole token that completes the match (TGI).
StopMode = Literal["exclude", "include", "whole_token"]


class Grammar(Struct, frozen=True):
    """A constraint on the form of an answer."""

    kind: Literal["regex", "json", "lark"]
    source: str  # a pattern, a JSON schema as text, or a grammar in llguidance's Lark
    field: str = "grammar"  # the request's field that it came from, for error messages
    closed: bool = False  # as in TGI, an object with `properties` has no other key unless it says so


class Options(SamplingFields, frozen=True, kw_only=True):
    """A request's settings, the same for every entry point. None means that no value was given."""

    max_new_tokens: int | None = None  # None fills the context
    min_tokens: int = 0  # that come before an end token, a stop token or a stop string can end the answer
    n: int = 1  # answers that each prompt gets
    best_of: int | None = None  # answers that are generated to choose those from; None means `n`
    beams: Beams | None = None  # the `n` answers are then the best hypotheses of one beam search
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    stop_mode: StopMode = "exclude"
    top_n_tokens: int | None = None
    # The engine lists the larger of the two counts at every position, so a reply cuts each list to its own.
    prompt_top_n_tokens: int | None = None
    truncate: int | None = None  # keeps this many tokens at the end of the prompt
    add_special_tokens: bool | None = None  # None adds them to text, and not to a rendered chat
    detokenize: bool = True  # or else the answer has only tokens, and no text
    skip_special_tokens: bool = True  # in the answer's text
    cache_salt: str | None = None  # requests share cached prefixes only under the same salt
    priority: int = 0  # among its tenant's requests, the lowest starts first
    score_prompt: bool = False
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: tuple[int, ...] = ()  # empty allows all
    bad_words: tuple[str, ...] = ()
    watermark: bool = False
    grammar: Grammar | None = None
    thinking_token_budget: int | None = None  # for a chat; -1 sets no limit
    adapter_id: str | None = None
    model: str | None = None  # OpenAI's way to name a LoRA adapter


class Dialect(Struct, frozen=True, kw_only=True):
    """Where the entry points differ: the names that error messages give to fields, and a few rules."""

    prompt_field: str = "prompt"
    length_field: str = "max_tokens"
    top_n_field: str = "logprobs"
    truncate_field: str = "truncate_prompt_tokens"
    # Replaces the message for an unknown adapter, which points to /v1/models. It may use {base} and {names}.
    unknown_adapter: str | None = None
    min_new_tokens: int = 0
    caps_length: bool = False  # a length that exceeds the context is lowered to fit, and not refused
    # TGI refuses values that OpenAI and vLLM take: `top_p` of 0 or 1, `typical_p` of 1, `top_k` of 0 or -1,
    # a negative seed, and -1 to truncate to what fits.
    strict_ranges: bool = False
    # Sampling options that are None take the model's recommended values, and otherwise temperature 1.
    uses_generation_config: bool = False
    text_is_ids: bool = False  # a prompt's text is comma-separated token ids
    checks_grammar: bool = True  # or else a grammar is only translated, and the engine finds its faults
    isolates_failures: bool = False  # an answer that fails gets its own `error`, and the others go on
