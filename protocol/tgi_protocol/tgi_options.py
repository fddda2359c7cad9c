"""TGI's options that are not fields of Config. None is dropped in silence."""

from typing import NamedTuple


class OtherOption(NamedTuple):
    reason: str
    refused: bool  # otherwise it cannot change an answer, and is accepted with a line of log
    harmless_values: tuple[str, ...] = ()  # these ask for what happens anyway
    is_switch: bool = False
    short_flag: str | None = None


def _refused(feature: str, *harmless_values: str) -> OtherOption:
    return OtherOption(f"{feature} is not supported", True, harmless_values)


def _refused_switch(feature: str) -> OtherOption:
    return OtherOption(f"{feature} is not supported", True, ("false",), is_switch=True)


def _ignored(reason: str, *, is_switch: bool = False, short_flag: str | None = None) -> OtherOption:
    return OtherOption(reason, False, ("false",) if is_switch else (), is_switch, short_flag)


_INTERLEAVED = "prompts are chunked and take turns with decoding"
_ONE_PROCESS = "one engine process needs no rendezvous"

OTHER_FLAGS = {
    "cuda_graphs": _ignored("the plan chooses the shapes"),
    "cuda_memory_fraction": _refused("a share of the card (give --device-memory)", "1", "1.0"),
    "enable_prefill_logprobs": _ignored("prompt log-probabilities are always on offer", is_switch=True),
    "env": _ignored("the device and the plan are always logged", is_switch=True, short_flag="-e"),
    "lora_adapters": _refused("serving adapters"),
    "master_addr": _ignored(_ONE_PROCESS),
    "master_port": _ignored(_ONE_PROCESS),
    "max_waiting_tokens": _ignored(_INTERLEAVED),
    "ngrok": _refused_switch("a tunnel"),
    "ngrok_authtoken": _refused("a tunnel"),
    "ngrok_edge": _refused("a tunnel"),
    "num_shard": _refused("sharding", "1"),
    "otlp_endpoint": _refused("tracing"),
    "otlp_service_name": _ignored("no traces are sent"),
    "prometheus_port": _ignored("metrics are at /metrics on the HTTP port"),
    "rope_factor": _refused("overriding the model's RoPE"),
    "rope_scaling": _refused("overriding the model's RoPE"),
    "shard_uds_path": _ignored("the engine listens in a private temporary folder"),
    "sharded": _refused("sharding", "false"),
    "tokenizer_config_path": _refused("another tokenizer_config.json"),
    "usage_stats": _ignored("no usage statistics are ever sent"),
    "waiting_served_ratio": _ignored(_INTERLEAVED),
    "weights_cache_override": _refused("a separate weights folder (give the folder as --model-id)"),
}

# These have no flag.
OTHER_VARIABLES = {
    "attention": _ignored("the device chooses its attention"),
    "base_image_tokens": _ignored("it sizes LLaVA's inputs, and only text models are served"),
    "hf_api_token": _ignored("the Hub client takes its token from HF_TOKEN"),
    "queue_threshold_ms": _ignored("requests start in order of arrival"),
}
