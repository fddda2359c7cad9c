"""TGI's x-* response headers. No text of a request ever reaches one."""

import string
from urllib.parse import quote

from tgi_server.entrypoints.http.generation import Generation

_TIME_HEADERS = {
    "x-total-time": "total",
    "x-validation-time": "validation",
    "x-queue-time": "queue",
    "x-inference-time": "inference",
    "x-time-per-token": "per_token",
}
HEADER_NAMES = (
    *("x-compute-type", "x-compute-characters", "x-compute-time"),
    *_TIME_HEADERS,
    *("x-prompt-tokens", "x-generated-tokens"),
)


def opening_headers(generation: Generation) -> dict[str, str]:
    """What is known before the first token."""
    choices = generation.choices
    choices_a_prompt = sum(len(choice.request.prompt_ids) for choice in choices) // generation.prompt_tokens
    characters = sum(len(choice.answer.valid.prompt_text or "") for choice in choices[::choices_a_prompt])
    compute_type = generation.service.config.server.compute_type or f"{generation.info.device}+optimized"
    return {
        # A line break or a letter beyond ASCII would break the reply.
        "x-compute-type": quote(compute_type, safe=string.punctuation + " "),
        "x-compute-characters": str(characters),
    }


def final_headers(generation: Generation) -> dict[str, str]:
    """Summed over the answers in the reply. A prompt counts once."""
    choices = generation.choices
    headers = opening_headers(generation)
    for name, field in _TIME_HEADERS.items():
        headers[name] = str(int(1000 * sum(getattr(choice.timings, field) for choice in choices)))
    headers["x-compute-time"] = f"{sum(choice.timings.total for choice in choices):.6f}"
    headers["x-prompt-tokens"] = str(generation.prompt_tokens)
    headers["x-generated-tokens"] = str(sum(len(choice.answer.pieces) for choice in choices))
    return headers
