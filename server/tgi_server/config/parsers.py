"""The settings whose text has a form of its own. A parser's ValueError says what was expected."""

import contextlib
import ipaddress
import json
import re
from collections.abc import Callable
from typing import Any, get_args

from tgi_server.config.groups import Quantize
from tgi_server.config.logs import LEVELS
from tgi_server.protocol.adapters import AdapterSource
from tgi_server.utils.sizes import parse_bytes

# Joins the values of a repeated flag that may contain commas. No argument or variable can contain it.
REPEAT_SEPARATOR = "\0"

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


def parse_secret(text: str) -> str:
    secret = text.strip()
    if not (secret and secret.isascii() and secret.isprintable()):
        raise ValueError("it is sent in a header, so it must be printable ASCII, and not empty")
    return secret


def _parse_api_keys(text: str) -> tuple[str, ...]:
    keys = text.split(REPEAT_SEPARATOR)
    if not all(map(str.strip, keys)):
        raise ValueError("it is blank. Give it a key, or remove it to serve without one")
    return tuple(dict.fromkeys(map(parse_secret, keys)))


def _split_address(text: str) -> tuple[str | None, str, int | None] | None:
    match = _ADDRESS.fullmatch(text.strip().lower())
    if match is None or not 0 < int(match["port"] or 1) < 2**16:
        return None
    return match["scheme"], match["host"], int(match["port"]) if match["port"] else None


def _parse_origins(text: str) -> tuple[str, ...]:
    """Each as a browser would send it, since they are compared as text. None at all means any."""
    origins = [_parse_origin(part.strip()) for part in text.split(",") if part.strip()]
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
    """Container runtimes set HOSTNAME to the container's name, which means every address, as in TGI."""
    with contextlib.suppress(ValueError):
        return str(ipaddress.ip_address(_parse_hostname(text)))
    if _MISTYPED_ADDRESS.search(text):
        raise ValueError(_EXPECTED_HOST)
    return "0.0.0.0"


def parse_log_level(text: str) -> str:
    """Of a filter such as `info,text_generation_router=debug,h2=off`, the lowest level for TGI counts."""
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
            "only fp8 and int8 have kernels here. Give --quantize fp8 on Gaudi, int8 on the CPU, or no flag; "
            "a checkpoint in awq, compressed-tensors or gptq needs none"
        )
    return name


def _parse_buckets(text: str) -> tuple[str, ...]:
    entries = tuple("".join(entry.split()).lower() for entry in text.split(","))
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}(x[0-9]{1,9})?", entry) for entry in entries):
        raise ValueError("expected sizes such as 32,128, each perhaps with its blocks, as in 128x16")
    return entries


def _parse_objects(text: str) -> str:
    """Merges the objects of a repeated flag. For a key that several have, the last one wins."""
    try:
        objects = [json.loads(part) for part in text.split(REPEAT_SEPARATOR)]
    except (ValueError, RecursionError):
        objects = [None]
    if not all(isinstance(each, dict) for each in objects):
        raise ValueError('expected a JSON object, such as {"num_hidden_layers": 2}')
    if len(objects) == 1:
        return text
    return json.dumps({key: value for each in objects for key, value in each.items()})


def _parse_numbers(text: str) -> tuple[int, ...]:
    if not all(re.fullmatch(r"\s*[0-9]{1,9}\s*", number) for number in text.split(",")):
        raise ValueError("expected numbers such as 0,1")
    return tuple(dict.fromkeys(map(int, text.split(","))))


def _parse_rope_scaling(text: str) -> str:
    kind = text.strip().lower()
    if kind == "dynamic":
        raise ValueError("its frequencies change with the length, which a static step cannot do. Use linear")
    if kind != "linear":
        raise ValueError("expected linear")
    return kind


def _parse_adapters(text: str) -> tuple[str, ...]:
    entries = tuple(filter(None, map(str.strip, text.split(","))))
    names = [AdapterSource.parse(entry).name for entry in entries]
    if len(set(names)) < len(names):
        raise ValueError("each adapter needs an id of its own")
    return entries


SPECIAL_PARSERS: dict[str, Callable[[str], Any]] = {
    "api_key": _parse_api_keys,
    "config_override": _parse_objects,
    "cors_allow_origin": _parse_origins,
    "decode_buckets": _parse_buckets,
    "device_ids": _parse_numbers,
    "device_memory": _parse_memory,
    "hostname": _parse_hostname,
    "log_level": parse_log_level,
    "lora_adapters": _parse_adapters,
    "max_stored_bytes": parse_bytes,
    "otlp_endpoint": _parse_collector,
    "prefill_buckets": _parse_buckets,
    "prof_ranks": _parse_numbers,
    "quantize": _parse_quantize,
    "rope_scaling": _parse_rope_scaling,
}
