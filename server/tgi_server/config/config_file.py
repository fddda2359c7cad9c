"""Reads the YAML file of --config.

A value is taken as the text that was written, which its flag then parses. YAML's own types would turn
`off` into false, and the revision `0123` into 83.
"""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from tgi_server.config.command_line import no_such_flag
from tgi_server.config.config import flag_name
from tgi_server.protocol.errors import ConfigError

_STANDARD_TAG = "tag:yaml.org,2002:"
_KINDS = ("str", "int", "float", "bool", "null", "timestamp", "value", "seq", "map")
_LAYOUT = "write each flag on a line of its own, as in `max-total-tokens: 2048`"
# YAML's errors quote the name of an alias or a tag, which may be a key that starts with * or !.
_QUOTED_NAME = re.compile(r"(?<=alias|nchor|andle) ['\"].*")
_VARIABLE = re.compile(r"\$\{\w+[^}]*\}|^\$[A-Z_]+(/|$)")


class Entry(NamedTuple):
    name: str  # the flag's, with underscores
    value: str | list[Any]
    source: str  # its place in the file, for errors


def read_config_file(path: str, options: Mapping[str, str]) -> Iterator[Entry]:
    """Yields the file's flags. `options` maps each flag to the option that it names."""
    lines: dict[str, int] = {}
    for key, node in _read_pairs(path):
        line = key.start_mark.line + 1
        place = f"--config {path}, line {line}"
        # Only the first word is quoted: without a space after its colon, a value becomes part of the key.
        word = re.match(r"-*([\w-]*)(.*)", key.value if isinstance(key.value, str) else "", re.DOTALL)
        if word is None or not word[1] or word[2]:
            raise ConfigError(f"{place} is not a flag: {_LAYOUT}.")
        name, source = word[1].replace("-", "_"), f"{place}: {word[1]}"
        if name == "config":
            raise ConfigError(f"{source} cannot be used: one file cannot include another.")
        if name not in options:
            raise ConfigError(f"{place}: {no_such_flag(flag_name(name), list(map(flag_name, options)))}.")
        if (option := options[name]) in lines:
            raise ConfigError(f"{source} repeats the setting of line {lines[option]}: remove one of them.")
        lines[option] = line
        try:
            value = _flag_value(node, is_adapters=option == "lora_adapters" == name)
        except ValueError as error:
            raise ConfigError(f"{source} {error}.") from None
        except RecursionError:
            raise ConfigError(f"{source} contains itself: remove the alias.") from None
        # An empty list of keys is refused like a blank key, as it would leave the server open.
        if value != [] or name == "api_key":
            yield Entry(name, "" if value == [] else value, source)


def _read_pairs(path: str) -> list[tuple[yaml.Node, yaml.Node]]:
    try:
        root = yaml.compose(Path(path).expanduser().read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise ConfigError(f"--config {path} cannot be read ({error.strerror}): correct the path.") from None
    except yaml.MarkedYAMLError as error:  # its own text would quote the line
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        problem = _QUOTED_NAME.sub("", ", ".join(filter(None, [error.context, error.problem])))
        raise ConfigError(f"--config {path}{line} is not valid YAML: {problem}.") from None
    except (yaml.YAMLError, RecursionError):
        raise ConfigError(f"--config {path} is not YAML text: save it in UTF-8.") from None
    if root is None or _is(root, "null"):
        return []
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"--config {path} does not map flags to values: {_LAYOUT}.")
    return root.value


def _flag_value(node: yaml.Node, is_adapters: bool = False) -> str | list[Any]:
    """Returns what would follow the flag on the command line. A mapping becomes JSON."""
    _check_tag(node)
    if isinstance(node, yaml.SequenceNode):
        return [_flag_value(each) for each in node.value]
    if isinstance(node, yaml.MappingNode):
        if is_adapters:
            return [f"{_flag_value(name)}={_flag_value(path)}" for name, path in node.value]
        return json.dumps(_json_value(node), ensure_ascii=False)
    assert isinstance(node, yaml.ScalarNode)
    if _is(node, "null") or not node.value.strip():
        raise ValueError("has no value: give it one, or remove the line")
    if _VARIABLE.search(node.value) and node.style not in ("|", ">"):
        raise ValueError("names a variable, which is not expanded: write the value, or give it as a flag")
    return node.value


def _json_value(node: yaml.Node) -> Any:
    _check_tag(node)
    if isinstance(node, yaml.SequenceNode):
        return list(map(_json_value, node.value))
    if isinstance(node, yaml.MappingNode):
        fields = {str(_flag_value(key)): _json_value(value) for key, value in node.value}
        if len(fields) < len(node.value):
            raise ValueError("has a key twice: remove one of them")
        return fields
    assert isinstance(node, yaml.ScalarNode)
    if node.style is not None:  # it is quoted, or a block
        return node.value
    if not node.value:
        raise ValueError("has a key without a value: give it one, or write null")
    if _is(node, "null"):
        return None
    with contextlib.suppress(ValueError):
        return json.loads(node.value.lower() if _is(node, "bool") else node.value)
    if _is(node, "bool", "int", "float"):
        raise ValueError(
            f"has `{node.value}`, which YAML's versions read differently: write true, false or a number as "
            "JSON does, or put it in quotes"
        )
    return node.value


def _is(node: yaml.Node, *kinds: str) -> bool:
    return node.tag.removeprefix(_STANDARD_TAG) in kinds


def _check_tag(node: yaml.Node) -> None:
    if not _is(node, *_KINDS):
        raise ValueError("has a YAML tag or a merge key, which is not read: write the value, in quotes")
