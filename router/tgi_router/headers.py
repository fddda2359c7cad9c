"""TGI's x-* response headers. Their values are numbers and the device's name, never a user's text."""

from tgi_router.generation import Generation

_TIME_HEADERS = {
    "x-total-time": "total",
    "x-validation-time": "validation",
    "x-queue-time": "queue",
    "x-inference-time": "inference",
    "x-time-per-token": "per_token",
}


def opening_headers(generation: Generation) -> dict[str, str]:
    """What is known before the first token."""
    characters = sum(len(choice.answer.valid.prompt_text or "") for choice in generation.choices)
    return {"x-compute-type": f"{generation.info.device}+optimized", "x-compute-characters": str(characters)}


def final_headers(generation: Generation) -> dict[str, str]:
    """Summed over the prompts."""
    choices = generation.choices
    headers = opening_headers(generation)
    for name, field in _TIME_HEADERS.items():
        headers[name] = str(int(1000 * sum(getattr(choice.timings, field) for choice in choices)))
    headers["x-compute-time"] = f"{sum(choice.timings.total for choice in choices):.6f}"
    headers["x-prompt-tokens"] = str(sum(len(choice.request.prompt_ids) for choice in choices))
    headers["x-generated-tokens"] = str(sum(len(choice.answer.pieces) for choice in choices))
    return headers
