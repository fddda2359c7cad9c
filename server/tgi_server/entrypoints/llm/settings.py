"""Reads `LLM`'s arguments with the same checks as the launcher's flags."""

import os
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import read_values, variable_names
from tgi_server.config.config import SETTINGS, Config, settings_tagged
from tgi_server.config.groups import Tag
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
SERVER_ONLY = settings_tagged(Tag.SERVER_ONLY)
# A program's environment may have a DEVICE or a DTYPE that is meant for something else.
_CACHE_VARIABLES = ("COMPILE_CACHE", "HUGGINGFACE_HUB_CACHE")
_DEFAULTS = {"log_level": "warn", "max_stop_sequences": 256}


def read_arguments(model: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Config:
    values: dict[str, Any] = {}
    for spelled, value in arguments.items():
        name = _ALIASES.get(spelled, spelled)
        if name in SERVER_ONLY:
            raise ConfigError(f"`{spelled}` cannot be honoured: it is for the server. Remove it.")
        if name not in SETTINGS or name == "model_id":
            near = get_close_matches(name, [*SETTINGS, *_ALIASES], 1)
            raise ConfigError(
                f"LLM has no argument `{spelled}`: {f'try `{near[0]}`' if near else 'see docs/library.md'}."
            )
        if value is not None and values.setdefault(name, value) is not value:
            raise ConfigError(f"`{name}` is given under two names: keep one.")
    names = {*variable_names(), *_CACHE_VARIABLES, *environment.HUB_TOKEN_NAMES}
    names -= {name.upper() for name in SERVER_ONLY}
    variables = {name: text for name, text in environment.variables().items() if name in names}
    config = read_values(_DEFAULTS | values | {"model_id": os.fspath(model)}, variables)
    if "log_level" in values or config.observability.json_output:
        configure_logging(config.observability.log_level, config.observability.json_output)
    return config
