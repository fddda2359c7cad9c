"""Reads the command line and the environment that TGI's launcher gives a shard, and our own flags."""

import argparse
import logging
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tgi_server.config.arguments import add_flags, configure, with_config_file
from tgi_server.config.config import Config, flag_name, settings_tagged
from tgi_server.config.groups import Tag
from tgi_server.config.logs import log_as_shard
from tgi_server.config.paths import DEFAULT_PREFIX
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_SWITCHES = ("json_output", "sharded", "trust_remote_code")
_SWITCH_VALUES = ("true", "false", "1", "0", "yes", "no", "on", "off")
_ROUTER_FLAGS = settings_tagged(Tag.TGI_ROUTER)
# A shard inherits these from TGI's launcher, in forms that only that launcher and its router need accept.
_ROUTER_VARIABLES = frozenset(
    name.upper()
    for name in (*_ROUTER_FLAGS, "api_key", "prometheus_port", "ngrok", "ngrok_authtoken", "ngrok_edge")
)


class Arguments(NamedTuple):
    config: Config
    uds_path: str
    rank: int


def add_parser(commands: Any) -> argparse.ArgumentParser:
    summary = "answer TGI's shard protocol on a Unix socket, for TGI's own launcher and router"
    parser = commands.add_parser("serve", help=summary, description=summary, conflict_handler="resolve")
    parser.add_argument(
        "positional_model", nargs="?", metavar="MODEL_ID", help="Hub id or local folder of the model"
    )
    parser.add_argument(
        "--uds-path", metavar="PREFIX", help=f"the socket is PREFIX-0 (default: {DEFAULT_PREFIX})"
    )
    parser.add_argument("--logger-level", dest="log_level", metavar="LEVEL", help="the same as --log-level")
    add_flags(parser)
    # A launcher's --sharded has a value, and a shard's has none.
    parser.add_argument("--sharded", nargs="?", const="true", help=argparse.SUPPRESS)
    for name in _SWITCHES:
        negation = flag_name(f"no_{name}")
        parser.add_argument(negation, dest=name, action="store_const", const="false", help=argparse.SUPPRESS)
    return parser


def read_arguments(flags: argparse.Namespace, variables: Mapping[str, str]) -> Arguments:
    flags = argparse.Namespace(**vars(flags))
    variables = {name: text for name, text in variables.items() if name not in _ROUTER_VARIABLES}
    if "PREFIX_CACHING" in variables:  # TGI 3 sets it, whatever the older name says
        variables.pop("USE_PREFIX_CACHING", None)
    _find_model(flags)
    log_as_shard(json_output=flags.json_output == "true")
    if flags.positional_model and flags.model_id not in (None, flags.positional_model):
        raise ConfigError("MODEL_ID and --model-id are one setting: give only the first.")
    flags.model_id = flags.positional_model or flags.model_id
    flags = with_config_file(flags)
    rank, world_size = _read_count(variables, "RANK", 0), _read_count(variables, "WORLD_SIZE", 1)
    if rank >= world_size:
        raise ConfigError(f"RANK cannot be {rank}: it must be below WORLD_SIZE, which is {world_size}.")
    if world_size > 1:
        if flags.num_shard not in (None, str(world_size)):
            raise ConfigError(
                "--num-shard and WORLD_SIZE are one setting: give only one, or make them equal."
            )
        flags.num_shard = str(world_size)
    config = configure(flags, variables)
    if flags.api_key is not None:
        raise ConfigError("--api-key cannot be honoured: a shard has no HTTP. Give it to the router.")
    if config.server.api_keys_file is not None:
        raise ConfigError("--api-keys-file cannot be honoured: a shard has no HTTP. Remove it.")
    if config.lora.adapter_dir is not None:
        raise ConfigError("--adapter-dir cannot be honoured: TGI's router has no routes for it. Remove it.")
    for name in _ROUTER_FLAGS:
        if getattr(flags, name) is not None:
            logger.info("%s has no effect: it is the router's to set.", flag_name(name))
    return Arguments(config, flags.uds_path or config.server.shard_uds_path, rank)


def _read_count(variables: Mapping[str, str], name: str, default: int) -> int:
    if not re.fullmatch("[0-9]{1,4}", text := variables.get(name, str(default))):
        raise ConfigError(f"{name} cannot be {text!r}: expected a whole number.")
    return int(text)


def _find_model(flags: argparse.Namespace) -> None:
    """Takes back a MODEL_ID that was read as a switch's value: TGI's switches take none, and ours may."""
    for name in _SWITCHES:
        value = getattr(flags, name)
        if flags.positional_model is None and value is not None and value.lower() not in _SWITCH_VALUES:
            flags.positional_model = value
            setattr(flags, name, "true")
