"""Checks and converts one setting's value. A parser's ValueError says what was expected."""

import contextlib
import ipaddress
import json
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, get_args

from msgspec import inspect

from tgi_server.config.chat_template import parse_chat_template
from tgi_server.config.config import Setting
from tgi_server.config.groups import Quantize
from tgi_server.config.logs import LEVELS
from tgi_server.protocol.adapters import AdapterSource
from tgi_server.utils.memory import parse_bytes

BOOLEANS = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)

_ADDRESS = re.compile(
    r"(?:(?P<scheme>[a-z][a-z0-9+.-]*)://)?(?P<host>[a-z0-9_.-]+|\[[0-9a-f:.]+\])(?::(?P<port>[0-9]{1,5}))?/?"
)
_HOST_NAME = re.compile(r"(?!-)[\w-]{1,63}(?:\.[\w-]{1,63})*\.?", re.ASCII)
# The resolver reads such a name as an abbreviated IPv4 address: `0` would be every address.
_ENDS_IN_NUMBER = re.compile(r"(?:^|\.)(?:[0-9]+|0x[0-9a-f]*)\.?$", re.IGNORECASE)
# A container's name can be all digits, but it has no port, scheme or quotes, and is not dotted numbers.
_MISTYPED_ADDRESS = re.compile(r"""[:/,\[\]"']|^[0-9]+(?:\.[0-9]*)+$""")
_EXPECTED_HOST = "expected one IP address or host name, such as 127.0.0.1 or ::1; the port goes in --port"
_DEFAULT_PORTS = {"http": 80, "https": 443}
_OTLP_PORT = 4317
_NEAREST_LEVELS = {"success": "info", "critical": "error", "off": "error"}
_OUR_LOG_TARGETS = ("text_generation", "tgi")


def parse_setting(setting: Setting, value: Any) -> Any:
    """Returns the value for the Config, given a flag's text, a repeated flag's list, or a Python value."""
    if is_repeatable(setting):
        values = list(value) if isinstance(value, list | tuple | range) else [value]
        return _LIST_PARSERS[setting.name](values)
    if setting.name in _TEXT_PARSERS:
        return _TEXT_PARSERS[setting.name](str(value))
    match value_type(setting):
        case inspect.BoolType():
            return parse_bool(value)
        case inspect.IntType(ge=low, le=high):
            return _parse_int(value, low or 0, high or 2**31 - 1)
        case inspect.FloatType(ge=low, le=high):
            assert low is not None
            assert high is not None
            return _parse_float(value, low, high)
        case inspect.LiteralType(values=choices):
            text = str(value).removeprefix("torch.") if setting.name == "dtype" else str(value)
            return _parse_choice(text, choices)
    return str(value).strip()


def is_repeatable(setting: Setting) -> bool:
    return setting.name in _LIST_PARSERS


def value_type(setting: Setting) -> inspect.Type:
    """Returns the type of the setting's value when it is set, with its bounds."""
    kind = inspect.type_info(setting.type)
    if isinstance(kind, inspect.UnionType):
        return next(member for member in kind.types if not isinstance(member, inspect.NoneType))
    return kind


def parse_bool(value: Any) -> bool:
    parsed = value if isinstance(value, bool) else BOOLEANS.get(str(value).strip().lower())
    if parsed is None:
        raise ValueError("expected true or false")
    return parsed


def _parse_int(value: Any, low: int, high: int) -> int:
    if isinstance(value, str) and value.strip().isdecimal() and len(value.strip()) < 20:
        value = int(value.strip())
    with contextlib.suppress(TypeError):
        if not isinstance(value, bool) and low <= operator.index(value) <= high:
            return operator.index(value)
    raise ValueError(f"expected a whole number from {low} to {high}")


def _parse_float(value: Any, low: float, high: float) -> float:
    with contextlib.suppress(OverflowError, TypeError, ValueError):
        if not isinstance(value, bool) and low <= float(value) <= high:
            return float(value)
    raise ValueError(f"expected a number from {low} to {high}")


def _parse_choice(text: str, choices: tuple[Any, ...]) -> str:
    if (choice := text.strip().lower()) not in choices:
        raise ValueError(f"expected one of {', '.join(choices)}")
    return choice


def _entries(values: list[Any]) -> list[str]:
    """Returns the comma-separated entries of all the values."""
    return [entry.strip() for value in values for entry in str(value).split(",")]


def parse_secret(text: str) -> str:
    secret = text.strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        raise ValueError("it is sent in a header, so it must be printable ASCII, and not empty")
    return secret


def _parse_api_keys(values: list[Any]) -> tuple[str, ...]:
    keys = list(map(str, values))  # a comma is part of a key
    if not all(map(str.strip, keys)):
        raise ValueError("it is blank. Give it a key, or remove it to serve without one")
    return tuple(dict.fromkeys(map(parse_secret, keys)))


def _split_address(text: str) -> tuple[str | None, str, int | None] | None:
    match = _ADDRESS.fullmatch(text.strip().lower())
    if match is None or not 0 < int(match["port"] or 1) < 2**16:
        return None
    return match["scheme"], match["host"], int(match["port"]) if match["port"] else None


def _parse_origins(values: list[Any]) -> tuple[str, ...]:
    """Returns the origins as a browser would send them, since they are compared as text. Empty means any."""
    origins = [_parse_origin(entry) for entry in _entries(values) if entry]
    if not origins:
        raise ValueError("give an origin, or * for any")
    return () if "*" in origins else tuple(dict.fromkeys(origins))


def _parse_origin(text: str) -> str:
    if text in ("*", "null"):
        return text
    scheme, host, port = _split_address(text) or (None, "", None)
    if scheme is None:
        raise ValueError("expected * or origins such as https://app.example.com, with no path or wildcard")
    return f"{scheme}://{host}" + ("" if port in (None, _DEFAULT_PORTS.get(scheme)) else f":{port}")


def _parse_collector(text: str) -> str:
    address = _split_address(text)
    if address is None or address[0] not in (None, "grpc", "http", "https"):
        raise ValueError("expected an OTLP gRPC address such as http://collector:4317, with no path or user")
    scheme, host, port = address
    return f"https://{host}:{port or 443}" if scheme == "https" else f"http://{host}:{port or _OTLP_PORT}"


def _parse_hostname(text: str) -> str:
    """Returns an IP address without brackets, or a host name, which the launcher resolves."""
    host = text.strip()
    if host.lower().removesuffix(".") == "localhost":
        return "127.0.0.1"
    with contextlib.suppress(ValueError):
        address = ipaddress.ip_address(host[1:-1] if host.startswith("[") and host.endswith("]") else host)
        return str(getattr(address, "ipv4_mapped", None) or address)
    if not _HOST_NAME.fullmatch(host) or _ENDS_IN_NUMBER.search(host):
        raise ValueError(_EXPECTED_HOST)
    return host.lower()


def parse_hostname_variable(text: str) -> str:
    """Reads HOSTNAME. Container runtimes set it to the container's name, which means 0.0.0.0, as in TGI."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(_parse_hostname(text)))
    if _MISTYPED_ADDRESS.search(text):
        raise ValueError(_EXPECTED_HOST)
    return "0.0.0.0"


def _parse_log_level(text: str) -> str:
    """Returns the lowest level that a filter such as `info,text_generation_router=debug` gives to TGI."""
    levels = []
    for part in filter(None, map(str.strip, text.lower().split(","))):
        target, _, level = part.rpartition("=")
        if not target and level.startswith(_OUR_LOG_TARGETS):
            level = "trace"  # a target alone asks for all that it logs
        level = _NEAREST_LEVELS.get(level, level)
        if level not in LEVELS:
            raise ValueError("expected debug, info, warn or error")
        if not target or target.startswith(_OUR_LOG_TARGETS):
            levels.append(level)
    return min(levels, key=LEVELS.__getitem__, default="info")


def _parse_memory(text: str) -> int:
    if (size := parse_bytes(text)) < 2**20:
        raise ValueError("give a unit, as in 96GiB")
    return size


def _parse_quantize(text: str) -> str:
    if (name := text.strip().lower()) not in get_args(Quantize):
        raise ValueError(
            "only fp8, int8 and int4 have kernels here. Give --quantize fp8 on Gaudi, int8 or int4 on the "
            "CPU, or no flag; a quantized checkpoint needs none"
        )
    return name


def _parse_buckets(values: list[Any]) -> tuple[str, ...]:
    values = ["x".join(map(str, each)) if isinstance(each, list | tuple) else each for each in values]
    entries = tuple("".join(entry.split()).lower() for entry in _entries(values))
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}(x[0-9]{1,9})?", entry) for entry in entries):
        raise ValueError("expected sizes such as 32,128, each perhaps with its blocks, as in 128x16")
    return entries


def _parse_objects(values: list[Any]) -> str:
    """Merges the objects of a repeated flag. For a key that several have, the last one wins."""
    try:
        texts = [each if isinstance(each, str) else json.dumps(dict(each)) for each in values]
        objects = list(map(json.loads, texts))
    except (RecursionError, TypeError, ValueError):
        objects = [None]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError('expected a JSON object, such as {"num_hidden_layers": 2}')
    if len(objects) == 1:
        return texts[0]
    return json.dumps({key: value for each in objects for key, value in each.items()})


def _parse_template_variables(values: list[Any]) -> str:
    text = _parse_objects(values)
    if reserved := json.loads(text).keys() & {
        "messages",
        "tools",
        "add_generation_prompt",
        "continue_final_message",
    }:
        raise ValueError(f"each request sets `{min(reserved)}` itself, so leave it out")
    return text


def _parse_model_names(values: list[Any]) -> tuple[str, ...]:
    if not all(names := _entries(values)):
        raise ValueError("a name cannot be empty")
    return tuple(dict.fromkeys(names))


def _parse_numbers(values: list[Any]) -> tuple[int, ...]:
    entries = _entries(values)
    if not all(re.fullmatch(r"[0-9]{1,9}", entry) for entry in entries):
        raise ValueError("expected numbers such as 0,1")
    return tuple(dict.fromkeys(map(int, entries)))


def _parse_rope_scaling(text: str) -> str:
    kind = text.strip().lower()
    if kind == "dynamic":
        raise ValueError("its frequencies change with the length, which a static step cannot do. Use linear")
    if kind != "linear":
        raise ValueError("expected linear")
    return kind


def _parse_adapters(values: list[Any]) -> tuple[str, ...]:
    entries: list[str] = []
    for value in values:
        if isinstance(value, Mapping):
            entries += [f"{name}={path}" for name, path in value.items()]
        else:
            entries += filter(None, _entries([value]))
    names = [AdapterSource.parse(entry).name for entry in entries]
    if len(set(names)) < len(names):
        raise ValueError("each adapter needs an id of its own")
    return tuple(entries)


# The settings whose flag can be repeated.
_LIST_PARSERS: dict[str, Callable[[list[Any]], Any]] = {
    "api_key": _parse_api_keys,
    "config_override": _parse_objects,
    "cors_allow_origin": _parse_origins,
    "decode_buckets": _parse_buckets,
    "default_chat_template_kwargs": _parse_template_variables,
    "device_ids": _parse_numbers,
    "lora_adapters": _parse_adapters,
    "prefill_buckets": _parse_buckets,
    "prof_ranks": _parse_numbers,
    "served_model_name": _parse_model_names,
}
# The settings whose text has a syntax of its own.
_TEXT_PARSERS: dict[str, Callable[[str], Any]] = {
    "chat_template": parse_chat_template,
    "device_memory": _parse_memory,
    "hostname": _parse_hostname,
    "kv_offload_size": _parse_memory,
    "log_level": _parse_log_level,
    "max_stored_bytes": parse_bytes,
    "otlp_endpoint": _parse_collector,
    "quantize": _parse_quantize,
    "rope_scaling": _parse_rope_scaling,
}
