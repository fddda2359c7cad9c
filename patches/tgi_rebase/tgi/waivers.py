"""Lists the parts of TGI's interface that this server does not implement, each with its reason.

A key is a glob pattern that matches an item's name, or "name: form" if only that form is waived.
"""

from fnmatch import fnmatchcase

_NO_IMAGES = "only text models are served; an image part is refused by name"
_LISTED = "TGI's document shows one model, but its route answers with a list of them, as ours does"
_NO_KERNELS = "it has no kernels here; the value is refused by name"
_RENAMED = "an older name for the same number and meaning"
_OTHER_QUANTIZERS = ("awq", "bitsandbytes*", "compressed-tensors", "eetq", "exl2", "gptq", "marlin")

WAIVERS = {
    "field CompletionComplete.logprobs": "TGI's is always null, and ours is OpenAI's object",
    "field FunctionDefinition.description": "in a call it is always null; in `tools` it is honoured",
    "field MessageChunk.image_url": _NO_IMAGES,
    "field Url.url": _NO_IMAGES,
    **dict.fromkeys((f"field ModelInfo.{name}" for name in ("created", "id", "owned_by")), _LISTED),
    "field TextMessage.tool_call_id": "an assistant's reply never has one; in a request it is honoured",
    "field ToolCall.type": "in the history it can only be `function`, so it is not read",
    "flag --model-id": "it is required, so that a mistake does not download BLOOM",
    "flag --ngrok*": "we open no tunnels; the flags are refused by name",
    "flag --prometheus-port": "a second port opens only if it is given; /metrics is always on the first",
    **dict.fromkeys((f"flag --quantize {name}" for name in _OTHER_QUANTIZERS), _NO_KERNELS),
    "flag --rope-scaling dynamic": "past the trained length, a token's angles depend on its whole request",
    "metric tgi_request_skipped_tokens": "TGI gives it no buckets, so its exporter shows a summary too",
    "proto generate.v2.WarmupRequest #1: message batch": "tgi-gaudi's v2 has a list, which reads one too",
    "proto generate.v[23].WarmupRequest #2: uint32 max_input_length": _RENAMED,
    "proto generate.v3.Request #12: uint32 prefix_len": _RENAMED,
}


def waiver(name: str, form: str) -> str | None:
    """Returns the reason why an item is waived, or None."""
    for pattern, reason in WAIVERS.items():
        if fnmatchcase(name, pattern) or fnmatchcase(f"{name}: {form}", pattern):
            return reason
    return None
