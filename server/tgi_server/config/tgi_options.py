"""TGI's options that are not fields of Config. None is dropped in silence."""

from typing import NamedTuple


class OtherOption(NamedTuple):
    reason: str
    refused: bool  # otherwise it cannot change an answer, and is accepted with a line of log
    harmless_values: tuple[str, ...] = ()  # these ask for what happens anyway
    is_switch: bool = False


def _refused(feature: str, *harmless_values: str) -> OtherOption:
    return OtherOption(f"{feature} is not supported", True, harmless_values)


def _refused_switch(feature: str) -> OtherOption:
    return OtherOption(f"{feature} is not supported", True, ("false",), is_switch=True)


def _ignored(reason: str, *, is_switch: bool = False) -> OtherOption:
    return OtherOption(reason, False, ("false",) if is_switch else (), is_switch)


_ALWAYS_SCORED = "prompt log-probabilities are always on offer"
_INTERLEAVED = "prompts are chunked and take turns with decoding"
_OWN_RENDEZVOUS = "the launcher tells the ranks where to meet"
_PLANNED_MEMORY = "the plan counts the memory, and --cuda-memory-fraction lowers it"

OTHER_FLAGS = {
    "cuda_graphs": _ignored("the plan chooses the shapes"),
    "enable_prefill_logprobs": _ignored(_ALWAYS_SCORED, is_switch=True),
    "master_addr": _ignored(_OWN_RENDEZVOUS),
    "master_port": _ignored(_OWN_RENDEZVOUS),
    "max_waiting_tokens": _ignored(_INTERLEAVED),
    "messages_api_enabled": _ignored("/invocations takes chats as well as prompts", is_switch=True),
    "ngrok": _refused_switch("a tunnel"),
    "ngrok_authtoken": _refused("a tunnel"),
    "ngrok_edge": _refused("a tunnel"),
    "usage_stats": _ignored("no usage statistics are ever sent"),
    "waiting_served_ratio": _ignored(_INTERLEAVED),
}

# These have no flag.
OTHER_VARIABLES = {
    "attention": _ignored("the device chooses its attention"),
    "base_image_tokens": _ignored("an image's tokens count as prompt tokens, on the same shapes"),
    "hf_hub_enable_hf_transfer": _ignored("the Hub client's own transfer is used", is_switch=True),
    "log_colorize": _ignored("the log has no colours", is_switch=True),
    "prefill_chunking": _ignored(_INTERLEAVED),
    "queue_threshold_ms": _ignored("requests start in order of arrival"),
    "request_logprobs": _ignored(_ALWAYS_SCORED, is_switch=True),
    "tgi_graph_reserved_mem": _ignored(_PLANNED_MEMORY),
    "tgi_wiggle_room": _ignored(_PLANNED_MEMORY),
    "vllm_exponential_bucketing": _ignored("the plan chooses the shapes"),
    "vllm_skip_warmup": _ignored("--warmup off skips the warmup", is_switch=True),
}
