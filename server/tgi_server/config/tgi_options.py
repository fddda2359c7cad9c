"""TGI's options that have no setting here. Each one is either refused, or ignored with a line in the log."""

from typing import NamedTuple


class OtherOption(NamedTuple):
    reason: str
    refused: bool = False  # an option is only ignored if it cannot change an answer
    is_switch: bool = False  # it takes no value, and false is accepted in silence
    neutral: tuple[str, ...] = ()  # values that ask for what happens anyway


_ALWAYS_SCORED = "prompt log-probabilities are always available"
CHUNKED_PREFILL = "prefill is always chunked, and streams go on during it"
_NO_TUNNEL = "a tunnel is not supported"
_OWN_RENDEZVOUS = "the launcher sets up the ranks' rendezvous"
PLANNED_BUCKETS = "the plan chooses the buckets"
_PLANNED_MEMORY = "the plan counts the memory, and --cuda-memory-fraction lowers it"

OTHER_FLAGS = {
    "cuda_graphs": OtherOption(PLANNED_BUCKETS),
    "enable_prefill_logprobs": OtherOption(_ALWAYS_SCORED, is_switch=True),
    "master_addr": OtherOption(_OWN_RENDEZVOUS),
    "master_port": OtherOption(_OWN_RENDEZVOUS),
    "max_waiting_tokens": OtherOption(CHUNKED_PREFILL),
    "messages_api_enabled": OtherOption("/invocations takes chats as well as prompts", is_switch=True),
    "ngrok": OtherOption(_NO_TUNNEL, refused=True, is_switch=True),
    "ngrok_authtoken": OtherOption(_NO_TUNNEL, refused=True),
    "ngrok_edge": OtherOption(_NO_TUNNEL, refused=True),
    "usage_stats": OtherOption("no usage statistics are ever sent"),
    "waiting_served_ratio": OtherOption(CHUNKED_PREFILL),
}

# These have no flag.
OTHER_VARIABLES = {
    "attention": OtherOption("the device chooses the attention backend"),
    "base_image_tokens": OtherOption("an image's tokens count as prompt tokens, in the same buckets"),
    "hf_hub_enable_hf_transfer": OtherOption("the Hub client's own transfer is used", is_switch=True),
    "log_colorize": OtherOption("the log has no colours", is_switch=True),
    "prefill_chunking": OtherOption(CHUNKED_PREFILL),
    "queue_threshold_ms": OtherOption("requests start in order of arrival"),
    "request_logprobs": OtherOption(_ALWAYS_SCORED, is_switch=True),
    "tgi_graph_reserved_mem": OtherOption(_PLANNED_MEMORY),
    "tgi_wiggle_room": OtherOption(_PLANNED_MEMORY),
    "vllm_api_key": OtherOption("the server asks for a key only with API_KEY or --api-key"),
    "vllm_exponential_bucketing": OtherOption(PLANNED_BUCKETS),
    "vllm_skip_warmup": OtherOption("--warmup off skips the warmup", is_switch=True),
}
