"""vLLM's options, as flags and as `LLM`'s arguments: other names for our settings, and those that have none.

None of them is an environment variable, since names such as MODEL and HOST are set for other programs.
"""

import json
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from tgi_server.config.groups import MTP
from tgi_server.config.parsers import parse_bool
from tgi_server.config.tgi_options import CHUNKED_PREFILL, PLANNED_BUCKETS, OtherOption

_MULTIPLES = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}


class Alias(NamedTuple):
    """Another name for a setting."""

    setting: str
    # Returns the setting's value, or None to leave it unset. Its ValueError says what was expected.
    convert: Callable[[Any], Any] = lambda value: value
    short_flag: str | None = None
    is_switch: bool = False
    further: Mapping[str, Callable[[Any], Any]] = {}  # other settings that it gives, each with its `convert`

    @property
    def converters(self) -> dict[str, Callable[[Any], Any]]:
        return {self.setting: self.convert, **self.further}


def _token_count(value: Any) -> Any:
    if match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([kKmM])", str(value).strip()):
        return int(Decimal(match[1]) * _MULTIPLES[match[2]])
    return None if str(value).strip() in ("auto", "-1") else value


def _as_object(value: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(value) if isinstance(value, str) else value)
    except (RecursionError, TypeError, ValueError):
        raise ValueError("expected a JSON object") from None


def _lora_modules(value: Any) -> list[Any]:
    def entry(module: Any) -> Any:
        if not str(module).lstrip().startswith("{"):
            return module
        fields = _as_object(module)
        return f"{fields.get('name', '')}={fields.get('path', '')}"

    return list(map(entry, value if isinstance(value, list | tuple) else [value]))


def _image_limit(value: Any) -> Any:
    limits = _as_object(value)
    if any(count for kind, count in limits.items() if kind != "image"):
        raise ValueError('only images are read here, so give their count alone, as in {"image": 4}')
    return limits.get("image")


def _gibibytes(value: Any) -> str:
    return f"{value}GiB"


def _load_format(value: Any) -> bool | None:
    if value not in ("auto", "safetensors", "pt", "dummy"):
        raise ValueError("expected auto or dummy, as the format is found from the files")
    return value == "dummy" or None


def _quantization(value: Any) -> Any:
    if value == "inc":
        raise ValueError("leave it out, as QUANT_CONFIG alone turns on Intel Neural Compressor")
    return value


# The others only tune vLLM's proposers, where the count of draft tokens adapts by itself.
_SPECULATIVE_KEYS = (
    *("method", "model", "revision", "num_speculative_tokens", "prompt_lookup_max", "prompt_lookup_min"),
    *("draft_tensor_parallel_size", "disable_by_batch_size", "max_model_len"),
)


def _speculative_tokens(value: Any) -> Any:
    fields = _as_object(value)
    for key in fields.keys() - set(_SPECULATIVE_KEYS):
        raise ValueError(f"its {key} cannot be honoured, so remove that")
    if fields.get("num_speculative_tokens") is None:
        raise ValueError("it needs num_speculative_tokens, such as 3")
    return fields["num_speculative_tokens"]


def _draft_model(value: Any) -> str | None:
    fields = _as_object(value)
    method, model = str(fields.get("method") or "draft_model"), fields.get("model")
    if "ngram" in (method, model):
        return None
    if method.endswith(MTP) and not model:
        return MTP
    if method not in ("draft_model", "eagle3") or not model:
        raise ValueError(
            "expected the method ngram or mtp without a model, or draft_model or eagle3 with one"
        )
    return f"{model}@{fields['revision']}" if fields.get("revision") else str(model)


ALIASES = {
    "allowed_local_media_path": Alias("image_dir"),
    "cache_dir": Alias("compile_cache"),  # furiosa-llm's
    "disable_uvicorn_access_log": Alias("disable_log_requests", is_switch=True),
    "download_dir": Alias("huggingface_hub_cache"),
    "enable_prefix_caching": Alias("prefix_caching", is_switch=True),
    "enforce_eager": Alias("execution", lambda value: "eager" if parse_bool(value) else None, is_switch=True),
    "gpu_memory_utilization": Alias("cuda_memory_fraction"),
    "hf_overrides": Alias("config_override"),
    "host": Alias("hostname"),
    "kv_offloading_size": Alias("kv_offload_size", _gibibytes),
    "limit_mm_per_prompt": Alias("max_images", _image_limit),
    "load_format": Alias("random_weights", _load_format),
    "lora_modules": Alias("lora_adapters", _lora_modules),
    "max_logprobs": Alias("max_top_n_tokens"),
    "max_model_len": Alias("max_total_tokens", _token_count),
    "max_num_batched_tokens": Alias("max_batch_prefill_tokens", _token_count),
    "max_num_seqs": Alias("max_batch_size"),
    "model": Alias("model_id"),
    "no_enable_prefix_caching": Alias("prefix_caching", lambda value: not parse_bool(value), is_switch=True),
    "quantization": Alias("quantize", _quantization, short_flag="-q"),
    "runner": Alias("model_task"),
    "speculative_config": Alias("speculate", _speculative_tokens, further={"draft_model": _draft_model}),
    "task": Alias("model_task"),
    "tensor_parallel_size": Alias("num_shard", short_flag="-tp"),
    "tokenizer": Alias("tokenizer_override"),
}

# vLLM's spellings of values, for the settings that have the same name here. None leaves a setting unset.
VALUES: dict[str, dict[str, str | None]] = {
    "dtype": {"auto": None, "half": "float16", "float": "float32"},
    "kv_cache_dtype": {"auto": None, "fp8": "fp8_e4m3fn", "fp8_e4m3": "fp8_e4m3fn", "fp8_inc": "fp8_e4m3fn"},
    "model_task": dict.fromkeys(("embed", "embedding", "score"), "pooling"),
}

_FOUND_IN_TEMPLATE = "the formats of tool calls and of reasoning are found from the chat template"
_REQUEST_LOG = "each request gets a line without its text, unless --disable-log-requests is given"
_OVERLAPPED_STEPS = "the host always prepares a step while the device runs the one before"
_NO_TLS = "TLS needs a proxy in front of the server"

VLLM_FLAGS = {
    "async_scheduling": OtherOption(_OVERLAPPED_STEPS, is_switch=True),
    "chat_template_content_format": OtherOption("the form of a message's content is found from the template"),
    "disable_custom_all_reduce": OtherOption("the ranks use torch.distributed", is_switch=True),
    "distributed_executor_backend": OtherOption("the ranks are local processes, unless --ray-address is set"),
    "enable_auto_tool_choice": OtherOption(_FOUND_IN_TEMPLATE, is_switch=True),
    "enable_chunked_prefill": OtherOption(CHUNKED_PREFILL, is_switch=True),
    "enable_log_requests": OtherOption(_REQUEST_LOG, is_switch=True),
    "enable_prompt_tokens_details": OtherOption("the usage always has the cached tokens", is_switch=True),
    "guided_decoding_backend": OtherOption("llguidance enforces every grammar"),
    "max_cpu_loras": OtherOption("every loaded adapter is kept in host memory"),
    "max_num_prefill_seqs": OtherOption(PLANNED_BUCKETS),
    "max_seq_len_to_capture": OtherOption(PLANNED_BUCKETS),
    "no_async_scheduling": OtherOption(_OVERLAPPED_STEPS, is_switch=True),
    "no_enable_chunked_prefill": OtherOption(CHUNKED_PREFILL, is_switch=True),
    "no_enable_log_requests": OtherOption(_REQUEST_LOG, is_switch=True),
    "num_scheduler_steps": OtherOption(_OVERLAPPED_STEPS),
    "reasoning_parser": OtherOption(_FOUND_IN_TEMPLATE),
    "swap_space": OtherOption("a preempted request is computed again"),
    "tool_call_parser": OtherOption(_FOUND_IN_TEMPLATE),
    "use_padding_aware_scheduling": OtherOption(PLANNED_BUCKETS, is_switch=True),
    "uvicorn_log_level": OtherOption("--log-level applies to every library"),
    "weights_load_device": OtherOption("the loader chooses where to read the weights"),
    # These would change an answer, or who may get one.
    "allowed_origins": OtherOption("--cors-allow-origin takes each origin", refused=True),
    "cpu_offload_gb": OtherOption("the weights stay on the device", refused=True, neutral=("0", "0.0")),
    "kv_transfer_config": OtherOption("--prefill-replicas sets up disaggregated prefill", refused=True),
    "override_generation_config": OtherOption(
        "the defaults are in the model's generation_config.json, and a request may send its own", refused=True
    ),
    "ssl_certfile": OtherOption(_NO_TLS, refused=True),
    "ssl_keyfile": OtherOption(_NO_TLS, refused=True),
    "tokenizer_mode": OtherOption("the tokenizer is transformers'", refused=True, neutral=("auto", "hf")),
}
