"""Reads `LLM`'s arguments with the same checks as the launcher's flags."""

import json
import os
from argparse import Namespace
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import read_settings, variable_names
from tgi_server.config.config import SETTING_GROUPS, Config
from tgi_server.config.logs import configure_logging
from tgi_server.protocol.errors import ConfigError

# vLLM's and furiosa-llm's names.
_ALIASES = {
    "cache_dir": "compile_cache",
    "download_dir": "huggingface_hub_cache",
    "hf_overrides": "config_override",
    "max_model_len": "max_total_tokens",
    "max_num_seqs": "max_batch_size",
    "tensor_parallel_size": "num_shard",
    "tokenizer": "tokenizer_override",
}
SERVER_ONLY = (
    *("hostname", "port", "prometheus_port", "api_key", "cors_allow_origin", "payload_limit"),
    *("max_best_of", "max_client_batch_size", "validation_workers", "request_timeout", "client_timeout"),
    *("graceful_termination_timeout", "otlp_endpoint", "otlp_service_name", "adapter_dir", "fine_tuning"),
    *("max_training_tokens", "training_defer_seconds", "training_pause_seconds", "training_shares_passes"),
    *("compute_type", "aip_http_port", "aip_predict_route", "aip_health_route", "skip_tokenizer_in_tgi"),
    "max_stored_bytes",
)
# A program's environment may have a DEVICE or a DTYPE that is meant for something else.
_CACHE_VARIABLES = ("COMPILE_CACHE", "HUGGINGFACE_HUB_CACHE")
_DEFAULTS = {"log_level": "warn", "max_stop_sequences": 256}


def read_arguments(model: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Config:
    given: dict[str, Any] = {}
    for spelled, value in arguments.items():
        name = _ALIASES.get(spelled, spelled)
        if name in SERVER_ONLY:
            raise ConfigError(f"`{spelled}` cannot be honoured: it is for the server. Remove it.")
        if name not in SETTING_GROUPS or name == "model_id":
            near = get_close_matches(name, [*SETTING_GROUPS, *_ALIASES], 1)
            raise ConfigError(
                f"LLM has no argument `{spelled}`: {f'try `{near[0]}`' if near else 'see docs/library.md'}."
            )
        if value is not None and given.setdefault(name, value) is not value:
            raise ConfigError(f"`{name}` is given under two names: keep one.")
    values = _DEFAULTS | given | {"model_id": os.fspath(model)}
    texts = {name: _as_text(name, value) for name, value in values.items() if value not in (None, (), [], {})}
    names = {*variable_names(), *_CACHE_VARIABLES, *environment.HUB_TOKEN_NAMES} - set(
        map(str.upper, SERVER_ONLY)
    )
    variables = {name: text for name, text in environment.variables().items() if name in names}
    config = read_settings(Namespace(**texts), variables).config
    if "log_level" in given or config.observability.json_output:
        configure_logging(config.observability.log_level, config.observability.json_output)
    return config


def _as_text(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            json.dumps(value) if name == "config_override" else ",".join(f"{k}={v}" for k, v in value.items())
        )
    if isinstance(value, list | tuple | range):
        return ",".join(
            "x".join(map(str, each)) if isinstance(each, list | tuple) else str(each) for each in value
        )
    return str(value).removeprefix("torch.") if name == "dtype" else str(value)
