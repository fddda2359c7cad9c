"""Lists the parts of TGI's interface that this server does not implement, each with its reason.

A key is a glob pattern that matches an item's name, or "name: form" if only that form is waived.
"""

from fnmatch import fnmatchcase

_HIGHER_DEFAULT = "the default limit is higher here, so every request that TGI accepts is accepted"
_MODEL_LIST = "TGI's document shows one model, but its route answers with a list of them, as ours does"
_NO_KERNELS = "this server has no kernels for it, and rejects the value"
_RENAMED = "an older name for the same number and meaning"
_OTHER_QUANTIZERS = ("bitsandbytes*", "eetq", "exl2", "marlin")

WAIVERS = {
    "field CompletionComplete.logprobs": "TGI's is always null, and ours is OpenAI's object",
    "field FunctionDefinition.description": "in a call it is always null; in `tools` it is honoured",
    **dict.fromkeys((f"field ModelInfo.{name}" for name in ("created", "id", "owned_by")), _MODEL_LIST),
    "field TextMessage.tool_call_id": "an assistant's reply never has one; in a request it is honoured",
    "field ToolCall.type": "in the history it can only be `function`, so it is not read",
    "flag --max-client-batch-size: usize = 4": _HIGHER_DEFAULT,
    "flag --max-stop-sequences: usize = 4": _HIGHER_DEFAULT,
    "flag --max-top-n-tokens: u32 = 5": _HIGHER_DEFAULT,
    "flag --model-id": "it is required, so that a mistake does not download BLOOM",
    "flag --ngrok*": "this server opens no tunnels, and rejects the flags",
    "flag --prometheus-port": "a second port opens only if it is given; /metrics is always on the first",
    **dict.fromkeys((f"flag --quantize {name}" for name in _OTHER_QUANTIZERS), _NO_KERNELS),
    "flag --rope-scaling dynamic": "beyond the trained length, a token's angles would depend on later tokens",
    "metric tgi_request_skipped_tokens": "TGI gives it no buckets, so its exporter shows a summary too",
    "proto generate.v2.WarmupRequest #1: message batch": "tgi-gaudi's v2 has a list, which also decodes one",
    "proto generate.v[23].WarmupRequest #2: uint32 max_input_length": _RENAMED,
    "proto generate.v3.Request #12: uint32 prefix_len": _RENAMED,
}


def waiver(name: str, form: str) -> str | None:
    """Returns the reason why an item is waived, or None."""
    for pattern, reason in WAIVERS.items():
        if fnmatchcase(name, pattern) or fnmatchcase(f"{name}: {form}", pattern):
            return reason
    return None
