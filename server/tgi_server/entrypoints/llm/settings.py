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
from tgi_server.config.vllm_options import ALIASES, VLLM_FLAGS
from tgi_server.protocol.errors import ConfigError

SERVER_ONLY = settings_tagged(Tag.SERVER_ONLY)
# A program's environment may have a DEVICE or a DTYPE that is meant for something else.
_CACHE_VARIABLES = ("COMPILE_CACHE", "HUGGINGFACE_HUB_CACHE")
_DEFAULTS = {"log_level": "warn", "max_stop_sequences": 256}


def read_arguments(model: str | os.PathLike[str], arguments: Mapping[str, Any]) -> Config:
    for spelled in arguments:
        name = ALIASES[spelled].setting if spelled in ALIASES else spelled
        if name in SERVER_ONLY:
            raise ConfigError(f"`{spelled}` cannot be honoured: it is for the server. Remove it.")
        if name not in SETTINGS | VLLM_FLAGS or name == "model_id":
            near = get_close_matches(name, [*SETTINGS, *ALIASES], 1)
            raise ConfigError(
                f"LLM has no argument `{spelled}`: {f'try `{near[0]}`' if near else 'see docs/library.md'}."
            )
    values = {name: value for name, value in arguments.items() if value is not None}
    names = {*variable_names(), *_CACHE_VARIABLES, *environment.HUB_TOKEN_NAMES}
    names -= {name.upper() for name in SERVER_ONLY}
    variables = {name: text for name, text in environment.variables().items() if name in names}
    config = read_values(_DEFAULTS | values | {"model_id": os.fspath(model)}, variables)
    if "log_level" in values or config.observability.json_output:
        configure_logging(config.observability.log_level, config.observability.json_output)
    return config
