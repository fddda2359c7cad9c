"""Flags and environment variables, read once into a Config. The command line wins."""

import argparse
import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import msgspec
from msgspec import inspect

from tgi_server.config.cards import visible_cards
from tgi_server.config.compatibility import check_compatibility
from tgi_server.config.config import Config, flag_name
from tgi_server.config.environment import HUB_TOKEN_NAMES
from tgi_server.config.logs import configure_logging, hide_in_logs
from tgi_server.config.parsers import REPEAT_SEPARATOR, SPECIAL_PARSERS, parse_hostname_variable, parse_secret
from tgi_server.config.tgi_options import OTHER_FLAGS, OTHER_VARIABLES
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {"port": "-p", "graceful_termination_timeout": "-g", "env": "-e"}
_OLDER_NAMES = {
    "cuda_memory_fraction": "hpu_memory_fraction",
    "max_input_tokens": "max_input_length",
    "prefix_caching": "use_prefix_caching",
}
# An error does not quote these. An address may hold a password.
_UNQUOTED = ("api_key", "otlp_endpoint")
# These flags can be repeated, and a comma is part of their value.
_REPEATED_WHOLE = ("api_key", "config_override")
_BOOLEANS = {"true": True, "1": True, "yes": True, "on": True} | dict.fromkeys(
    ("false", "0", "no", "off"), False
)


class Settings(NamedTuple):
    config: Config
    notes: list[str]  # to log, once logging is configured


class _Given(NamedTuple):
    source: str  # the flag or variable, as the user spelled it
    text: str


class _Field(NamedTuple):
    name: str
    kind: inspect.Type
    description: str
    default: Any
    has_flag: bool


class _Accumulate(argparse.Action):
    """Joins the values of a repeated flag, so that a later one adds to the earlier ones."""

    def __call__(self, parser: Any, flags: argparse.Namespace, text: Any, option: str | None = None) -> None:
        earlier = getattr(flags, self.dest)
        separator = REPEAT_SEPARATOR if self.dest in _REPEATED_WHOLE else ","
        setattr(flags, self.dest, text if earlier is None else f"{earlier}{separator}{text}")


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.epilog = "Each flag is also a variable, in capitals with underscores: MAX_TOTAL_TOKENS=2048."
    for field in _fields():
        if not field.has_flag:
            continue
        flags = [flag_name(field.name), *filter(None, [_SHORT_FLAGS.get(field.name)])]
        options: dict[str, Any] = {"help": field.description}
        if isinstance(field.kind, inspect.BoolType):
            options |= {"nargs": "?", "const": "true", "metavar": "true|false"}
        elif isinstance(field.kind, inspect.LiteralType):
            options["metavar"] = "|".join(map(str, field.kind.values))
        elif isinstance(field.kind, inspect.VarTupleType) or field.name in _REPEATED_WHOLE:
            options |= {"action": _Accumulate, "metavar": "TEXT"}
        else:
            is_number = isinstance(field.kind, (inspect.IntType, inspect.FloatType))
            options["metavar"] = "N" if is_number else "TEXT"
        if field.default not in (None, False, (), msgspec.NODEFAULT):
            options["help"] += f" (default: {str(field.default).lower()})"
        parser.add_argument(*flags, **options)
    parser.add_argument("--max-input-length", help=argparse.SUPPRESS)
    for name, option in OTHER_FLAGS.items():
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if option.is_switch else {}
        parser.add_argument(flag_name(name), help=argparse.SUPPRESS, **switch)


def read_settings(flags: argparse.Namespace, variables: Mapping[str, str]) -> Settings:
    def lookup(*names: str) -> _Given | None:
        from_flags = [
            _Given(flag_name(n), getattr(flags, n)) for n in names if getattr(flags, n, None) is not None
        ]
        # ENV is the shell's own variable, so TGI's --env has none.
        from_variables = [
            _Given(n.upper(), variables[n.upper()]) for n in names if n.upper() in variables and n != "env"
        ]
        found = from_flags or from_variables
        if len({given.text for given in found}) > 1:
            raise ConfigError(
                f"{found[0].source} and {found[1].source} are one setting: give only the first."
            )
        return found[0] if found else None

    values, notes = {}, []
    for field in _fields():
        given = lookup(field.name, *filter(None, [_OLDER_NAMES.get(field.name)]))
        if given and given.source == "PROMETHEUS_PORT" and given.text.startswith("tcp://"):
            notes.append("PROMETHEUS_PORT has no effect: Kubernetes set it, for a service of that name.")
        elif given:
            values[field.name] = _parse(field, given)
    if "model_id" not in values:
        raise ConfigError("No model was named: give --model-id, a Hub id or a local folder.")
    if values.get("warmup_enabled") is False:
        values.setdefault("warmup", "off")
    if "aip_http_port" in values:
        values["port"] = values["aip_http_port"]
    if "otlp_service_name" in values and "otlp_endpoint" not in values:
        notes.append("--otlp-service-name has no effect: without --otlp-endpoint, no traces are sent.")
    check_hub_tokens(variables)
    config = with_shard_count(Config.from_settings(**values))
    check_compatibility(config)
    return Settings(config, notes + _check_other_options(lookup))


def variable_names() -> list[str]:
    """Of the settings that have no flag."""
    return [field.name.upper() for field in _fields() if not field.has_flag]


def with_shard_count(config: Config) -> Config:
    if not config.parallel.sharded or config.parallel.num_shard is not None:
        return config
    cards = 0 if config.parallel.ray_address else len(visible_cards(config, config.platform.device))
    count = cards // (config.parallel.pipeline_parallel_size * config.parallel.data_parallel_size)
    if count < 2:
        raise ConfigError(
            f"--sharded cannot be honoured: {cards} cards are too few to share out. Give --num-shard."
        )
    return config.with_settings(num_shard=count)


def configure(flags: argparse.Namespace, variables: Mapping[str, str]) -> Config:
    """How every command starts: reads the settings, sets up logging by them, and logs their notes."""
    start_logging(flags, variables)
    config, notes = read_settings(flags, variables)
    configure_logging(config.observability.log_level, config.observability.json_output)
    hide_in_logs(*config.server.api_key)
    for note in notes:
        logger.info("%s", note)
    return config


def start_logging(flags: argparse.Namespace, variables: Mapping[str, str]) -> None:
    """Before the settings are read, so that their refusal is JSON too if that is asked for."""
    text = getattr(flags, "json_output", None) or variables.get("JSON_OUTPUT", "")
    configure_logging(json_output=_BOOLEANS.get(str(text).lower(), False))
    logging.captureWarnings(True)


def check_hub_tokens(variables: Mapping[str, str]) -> None:
    """The HTTP client's own refusal would quote the token."""
    for name in filter(variables.__contains__, HUB_TOKEN_NAMES):
        try:
            parse_secret(variables[name])
        except ValueError as error:
            raise ConfigError(f"{name} cannot be used: {error}.") from None


def _check_other_options(lookup: Callable[[str], _Given | None]) -> list[str]:
    notes = []
    for name, option in (OTHER_FLAGS | OTHER_VARIABLES).items():
        given = lookup(name)
        if given is None:
            continue
        text = given.text.lower()
        if text in option.harmless_values or (option.is_switch and _BOOLEANS.get(text) is False):
            continue
        if option.refused:
            raise ConfigError(f"{given.source} cannot be honoured: {option.reason}. Remove it.")
        notes.append(f"{given.source} has no effect: {option.reason}.")
    return notes


def _fields() -> list[_Field]:
    config_type = inspect.type_info(Config)
    assert isinstance(config_type, inspect.StructType)
    fields = []
    for field in (
        each for group in config_type.fields for each in cast(inspect.StructType, group.type).fields
    ):
        assert isinstance(field.type, inspect.Metadata)
        assert field.type.extra_json_schema is not None
        kind = field.type.type
        if isinstance(kind, inspect.UnionType):
            kind = next(member for member in kind.types if not isinstance(member, inspect.NoneType))
        description = field.type.extra_json_schema["description"]
        has_flag = (field.type.extra or {}).get("has_flag", True)
        fields.append(_Field(field.name, kind, description, field.default, has_flag))
    return fields


def _parse(field: _Field, given: _Given) -> Any:
    try:
        if any("\ud800" <= character <= "\udfff" for character in given.text):
            raise ValueError("expected text in UTF-8")
        if given.source == "HOSTNAME":
            return parse_hostname_variable(given.text)
        if field.name in SPECIAL_PARSERS:
            return SPECIAL_PARSERS[field.name](given.text)
        return _parse_by_type(field.kind, given.text.strip())
    except ValueError as error:
        value = "used" if field.name in _UNQUOTED else repr(given.text.replace(REPEAT_SEPARATOR, " "))
        raise ConfigError(f"{given.source} cannot be {value}: {error}.") from None


def _parse_by_type(kind: inspect.Type, text: str) -> Any:
    if isinstance(kind, inspect.BoolType):
        if text.lower() not in _BOOLEANS:
            raise ValueError("expected true or false")
        return _BOOLEANS[text.lower()]
    if isinstance(kind, inspect.LiteralType):
        if text.lower() not in kind.values:
            raise ValueError(f"expected one of {', '.join(map(str, kind.values))}")
        return text.lower()
    if isinstance(kind, inspect.IntType):
        low, high = kind.ge or 0, kind.le or 2**31 - 1
        if not (text.isdecimal() and len(text) < 20 and low <= int(text) <= high):
            raise ValueError(f"expected a whole number from {low} to {high}")
        return int(text)
    if isinstance(kind, inspect.FloatType):
        assert kind.ge is not None
        assert kind.le is not None
        with contextlib.suppress(ValueError):
            if kind.ge <= float(text) <= kind.le:
                return float(text)
        raise ValueError(f"expected a number from {kind.ge} to {kind.le}")
    return text
