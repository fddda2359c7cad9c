"""Says which fields of a request can go with beam search, for every entry point that offers it."""

from collections.abc import Iterable

from tgi_server.protocol.errors import ValidationError

_BEAM_ONLY = ("length_penalty", "early_stopping")
# Beams are ranked by the model's own log-probabilities, so nothing may change those or end a beam early.
_ALLOWED_WITH_BEAMS = (
    *("n", "best_of", "use_beam_search", "max_tokens", "max_completion_tokens", "ignore_eos"),
    *("temperature", "seed", "adapter_id", "truncate_prompt_tokens", "add_special_tokens", "cache_salt"),
    *("chat_template_kwargs", "documents", "guideline", "add_generation_prompt", "continue_final_message"),
    *("reasoning_effort", "include_reasoning", "echo", "return_token_ids", "include_stop_str_in_output"),
    *("detokenize", "skip_special_tokens", "spaces_between_special_tokens"),
)
_MAX_LENGTH_PENALTY = 32


def check_beam_fields(
    changed: Iterable[str], *, uses_beams: bool, temperature: float, length_penalty: float
) -> None:
    """Refuses a field that would have no effect. `changed` names those that differ from their defaults."""
    for name in changed:
        if uses_beams and name not in _BEAM_ONLY + _ALLOWED_WITH_BEAMS:
            raise ValidationError(f"`{name}` cannot go with `use_beam_search`: leave it out")
        if not uses_beams and name in _BEAM_ONLY:
            raise ValidationError(f"`{name}` needs `use_beam_search`")
    if uses_beams and (temperature not in (0, 1) or not abs(length_penalty) <= _MAX_LENGTH_PENALTY):
        raise ValidationError(
            "beam search takes no `temperature`, and a `length_penalty` "
            f"from -{_MAX_LENGTH_PENALTY} to {_MAX_LENGTH_PENALTY}"
        )
