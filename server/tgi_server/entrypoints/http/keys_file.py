"""Parses --api-keys-file. Any text in it may be a secret, so an error gives a line and quotes nothing."""

import hashlib
import re
from collections.abc import Collection
from typing import Any, NamedTuple

import yaml

from tgi_server.config.logs import hide_in_logs
from tgi_server.protocol.messages import DEFAULT_TENANT

# So that what is left of a key in a file that was cut short is refused, or is still too long to guess.
_MIN_KEY_LENGTH = 16
_HASH_PREFIX = "sha256:"
_LIMITS = ("max_concurrent_requests", "tokens_per_minute")
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_EXAMPLE = "as in `search: {keys: [KEY]}`"


class Limits(NamedTuple):
    max_concurrent_requests: int | None = None
    tokens_per_minute: int | None = None


class NamedKeys(NamedTuple):
    tenants: dict[bytes, str]  # by the digest of a key
    limits: dict[str, Limits]  # of every tenant


class KeysFileError(Exception):
    def __init__(self, node: Any, problem: str) -> None:
        super().__init__(problem if node is None else f"line {node.start_mark.line + 1}: {problem}")


def key_digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()


def default_keys(keys: Collection[str]) -> NamedKeys:
    """Returns the keys of --api-key, which all belong to one tenant."""
    tenants = {key_digest(key.encode()): DEFAULT_TENANT for key in keys}
    return NamedKeys(tenants, {DEFAULT_TENANT: Limits()})


def parse_keys_file(content: bytes, flag_keys: Collection[str] = ()) -> NamedKeys:
    """Returns the file's keys together with those of --api-key."""
    named = default_keys(flag_keys)
    for name, (name_node, entry) in _mapping(_compose(content), f"names with their keys, {_EXAMPLE}").items():
        if not _NAME.fullmatch(name):
            rule = "up to 64 ASCII letters, digits and any of _.@-, starting with a letter or a digit"
            raise KeysFileError(name_node, f"a name must be {rule}")
        fields = _mapping(entry, f"`keys` under the name, {_EXAMPLE}")
        for field, (node, _) in fields.items():
            if field not in ("keys", *_LIMITS):
                raise KeysFileError(node, f"the only fields are `keys`, `{'` and `'.join(_LIMITS)}`")
        if "keys" in fields:
            keys = fields["keys"][1]
            for key in keys.value if isinstance(keys, yaml.SequenceNode) else [keys]:
                if named.tenants.setdefault(_read_key(key, name), name) != name:
                    raise KeysFileError(
                        key, "another name, or --api-key, has this key too: give each its own"
                    )
        elif name != DEFAULT_TENANT:
            raise KeysFileError(name_node, "this name has no `keys`: add them, or `keys: []` for none")
        named.limits[name] = Limits(
            *(_read_limit(fields[each][1]) if each in fields else None for each in _LIMITS)
        )
    return named


def _compose(content: bytes) -> Any:
    """Returns YAML's nodes, whose values are the text as it was typed: a key such as 0123 is no number."""
    try:
        return yaml.compose(content, yaml.BaseLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"line {line}: it is not valid YAML: indent with spaces, and put keys in quotes"
    except (yaml.YAMLError, RecursionError):
        problem = "it is not YAML text: save it as UTF-8"
    raise KeysFileError(None, problem)


def _mapping(node: Any, expected: str) -> dict[str, tuple[Any, Any]]:
    """Returns the nodes of each entry's name and value, by that name."""
    if not isinstance(node, yaml.MappingNode) or not node.value:
        raise KeysFileError(node, f"{'it is empty: ' if node is None else ''}expected {expected}")
    entries: dict[str, tuple[Any, Any]] = {}
    for name, value in node.value:
        if _text(name) in entries:
            raise KeysFileError(name, "this is given twice: keep one, and list several keys as [KEY, KEY]")
        entries[_text(name)] = name, value
    return entries


def _text(node: Any) -> str:
    return node.value.strip() if isinstance(node, yaml.ScalarNode) else ""


def _read_key(node: Any, name: str) -> bytes:
    if (key := _text(node)).lower().startswith(_HASH_PREFIX):
        digits = key[len(_HASH_PREFIX) :]
        if not re.fullmatch("[0-9A-Fa-f]{64}", digits):
            raise KeysFileError(node, f"`{_HASH_PREFIX}` must be followed by 64 hexadecimal digits")
        if (digest := bytes.fromhex(digits)) == key_digest(b""):
            raise KeysFileError(node, "this is the hash of an empty key: hash the key again")
        return digest
    if not re.fullmatch(f"[!-~]{{{_MIN_KEY_LENGTH},}}", key):
        raise KeysFileError(
            node,
            f"a key must be at least {_MIN_KEY_LENGTH} ASCII characters without spaces, or "
            f"{_HASH_PREFIX}HASH. Put it in quotes, and list several as [KEY, KEY]",
        )
    if key in name:
        raise KeysFileError(node, "a name is shown in logs and metrics, so it must not contain its key")
    hide_in_logs(key)
    return key_digest(key.encode())


def _read_limit(node: Any) -> int:
    if not re.fullmatch("[1-9][0-9]{0,14}", digits := _text(node).replace("_", "")):
        raise KeysFileError(node, "a limit must be a whole number from 1, such as 60000, or be left out")
    return int(digits)
