"""Flags and environment variables, read once into a Config. The command line wins."""

import argparse
import contextlib
import ipaddress
import logging
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from tgi_protocol.config import Config, flag_name
from tgi_protocol.errors import ConfigError
from tgi_protocol.logs import LEVELS, configure_logging
from tgi_protocol.sizes import parse_bytes
from tgi_protocol.tgi_options import OTHER_FLAGS, OTHER_VARIABLES

logger = logging.getLogger(__name__)

_SHORT_FLAGS = {"port": "-p", "graceful_termination_timeout": "-g"}
_OLDER_NAMES = {"max_input_tokens": "max_input_length", "prefix_caching": "use_prefix_caching"}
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
        else:
            options["metavar"] = "N" if isinstance(field.kind, inspect.IntType) else "TEXT"
        if field.default not in (None, False, (), msgspec.NODEFAULT):
            options["help"] += f" (default: {str(field.default).lower()})"
        parser.add_argument(*flags, **options)
    parser.add_argument("--max-input-length", help=argparse.SUPPRESS)
    for name, option in OTHER_FLAGS.items():
        switch: dict[str, Any] = {"nargs": "?", "const": "true"} if option.is_switch else {}
        parser.add_argument(
            *filter(None, [flag_name(name), option.short_flag]), help=argparse.SUPPRESS, **switch
        )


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

    values = {}
    for field in _fields():
        if given := lookup(field.name, *filter(None, [_OLDER_NAMES.get(field.name)])):
            values[field.name] = _parse(field, given)
    if "model_id" not in values:
        raise ConfigError("No model was named: give --model-id, a Hub id or a local folder.")
    if values.get("warmup_enabled") is False:
        values.setdefault("warmup", "off")
    return Settings(Config(**values), _check_other_options(lookup))


def configure(flags: argparse.Namespace, variables: Mapping[str, str]) -> Config:
    """How every command starts: reads the settings, sets up logging by them, and logs their notes."""
    config, notes = read_settings(flags, variables)
    configure_logging(config.log_level, config.json_output)
    for note in notes:
        logger.info("%s", note)
    return config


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
    for field in config_type.fields:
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
        if field.name in _SPECIAL_PARSERS:
            return _SPECIAL_PARSERS[field.name](given.text)
        return _parse_by_type(field.kind, given.text.strip())
    except ValueError as error:
        raise ConfigError(f"{given.source} cannot be {given.text!r}: {error}.") from None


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
    if isinstance(kind, inspect.VarTupleType):
        return tuple(filter(None, map(str.strip, text.split(","))))
    return text


def _parse_hostname(text: str) -> str:
    """Docker sets HOSTNAME to the container's name, which TGI takes to mean every address."""
    if text.lower() == "localhost":
        return "127.0.0.1"
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        return "0.0.0.0"


def _parse_log_level(text: str) -> str:
    """TGI also takes a filter such as `info,text_generation_router=debug`; its lowest level counts."""
    levels = [part.rpartition("=")[2].strip() for part in text.lower().split(",")]
    if not all(level in LEVELS for level in levels):
        raise ValueError("expected debug, info, warn or error")
    return min(levels, key=LEVELS.__getitem__)


def _parse_memory(text: str) -> int:
    if (size := parse_bytes(text)) < 2**20:
        raise ValueError("give a unit, as in 96GiB")
    return size


def _parse_ranks(text: str) -> tuple[int, ...]:
    if not all(rank.strip().isdecimal() for rank in text.split(",")):
        raise ValueError("expected ranks such as 0,1")
    return tuple(map(int, text.split(",")))


_SPECIAL_PARSERS: dict[str, Callable[[str], Any]] = {
    "device_memory": _parse_memory,
    "hostname": _parse_hostname,
    "log_level": _parse_log_level,
    "prof_ranks": _parse_ranks,
}
