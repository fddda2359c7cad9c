"""Lists the fields of TGI, OpenAI and vLLM that change an answer, so that none is silently ignored.

Any other field, such as `user`, `store` or `metadata`, is accepted and has no effect.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tgi_server.protocol.errors import ValidationError

_EMPTY: tuple[Any, ...] = ("", [], (), {})

# For each field, the values besides null that ask for nothing.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_new_tokens", "temperature", "seed"), ()),
    **dict.fromkeys(("truncate", "truncate_prompt_tokens", "prompt_logprobs", "web_search_options"), ()),
    **dict.fromkeys(("n", "best_of", "top_p", "typical_p", "repetition_penalty", "length_penalty"), (1,)),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "min_p", "min_tokens"), (0,)),
    **dict.fromkeys(("logprobs", "top_logprobs", "top_n_tokens"), (0,)),
    **dict.fromkeys(
        (
            *("echo", "return_full_text", "decoder_input_details"),
            *("ignore_eos", "include_stop_str_in_output"),
            *("watermark", "watermarking", "use_beam_search", "early_stopping", "continue_final_message"),
            *("return_token_ids", "return_tokens_as_token_ids", "return_token_offsets", "return_prompt_text"),
        ),
        (False,),
    ),
    **dict.fromkeys(
        (
            *("do_sample", "add_special_tokens", "add_generation_prompt", "skip_special_tokens"),
            *("detokenize", "include_reasoning"),
        ),
        (True,),
    ),
    **dict.fromkeys(
        (
            *("parameters", "adapter_id", "lora_request", "cache_salt", "suffix", "prompt_embeds"),
            *("stop", "stop_token_ids", "logit_bias", "bad_words", "allowed_token_ids", "logprob_token_ids"),
            *("logits_processors", "repetition_detection", "vllm_xargs", "extra_args"),
            *("grammar", "structured_outputs", "structural_tag", "guided_decoding", "guided_grammar"),
            *("guided_json", "guided_regex", "guided_choice", "guided_whitespace_pattern"),
            *("tools", "tool_prompt", "functions", "guideline", "documents"),
            *("chat_template", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs"),
            *("audio", "moderation", "kv_transfer_params", "ec_transfer_params"),
        ),
        _EMPTY,
    ),
    "function_call": ("auto", "none"),
    "modalities": ([], ["text"]),
    "reasoning_effort": (),
    "response_format": ({"type": "text"},),
    "thinking_token_budget": (-1,),
    "tool_choice": ("auto", "none"),
    "top_k": (0, -1),
    "truncation_side": ("left",),
    "verbosity": ("medium",),
}

# Fields that ask for the same thing, so that a refusal can name the one that would work.
_SYNONYMS = (
    ("max_tokens", "max_new_tokens", "max_completion_tokens", "max_output_tokens"),
    ("truncate_prompt_tokens", "truncate"),
    ("logprobs", "top_n_tokens", "top_logprobs"),
    ("echo", "return_full_text"),
    ("temperature", "do_sample"),
    ("adapter_id", "lora_request"),
    ("tools", "functions"),
    ("tool_choice", "function_call"),
    (
        *("response_format", "grammar", "structured_outputs"),
        *("guided_json", "guided_regex", "guided_choice", "guided_decoding", "guided_grammar"),
    ),
)


def changed_fields(fields: Mapping[str, Any]) -> Iterator[str]:
    """Yields the names of the fields whose values would change the answer."""
    for name, value in fields.items():
        if name in NEUTRAL_VALUES and value not in (None, *NEUTRAL_VALUES[name]):
            yield name


def unused_field(fields: Mapping[str, Any], used: Collection[str]) -> str | None:
    """Returns the first field that would change the answer, and is not among those `used`."""
    return next((name for name in changed_fields(fields) if name not in used), None)


def refuse_unused_fields(fields: Mapping[str, Any], used: Collection[str]) -> None:
    """Refuses a field that the entry point would ignore, and names a synonym that it takes, if any."""
    if (name := unused_field(fields, used)) is None:
        return
    synonyms = (other for names in _SYNONYMS if name in names for other in names if other in used)
    fix = f"send `{other}` instead" if (other := next(synonyms, None)) else "leave it out"
    raise ValidationError(f"`{name}` is not supported here: {fix}")
