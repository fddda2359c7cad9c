"""A target's code, and a digest of it that comments, docstrings, annotations and layout do not change."""

import ast
import hashlib
import importlib.metadata
import importlib.util
import json
from functools import cache
from importlib.resources import files
from pathlib import Path

from tgi_patches.patch import Target

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef)
_NO_EFFECT = ("annotation", "ctx", "kind", "returns", "type_comment")

# By release of transformers, and then by target.
Records = dict[str, dict[str, str]]


def installed_release() -> str:
    return importlib.metadata.version("transformers")


@cache
def read_records() -> Records:
    return json.loads(files("tgi_patches").joinpath("records.json").read_bytes())


def is_recorded(target: Target) -> bool:
    """Whether some accepted release, whatever its number, has this very code."""
    digest = fingerprint(source_of(target))
    return digest is not None and any(each.get(str(target)) == digest for each in read_records().values())


def source_of(target: Target, packages: Path | None = None) -> str | None:
    """From the file, since a decorator or a patch may have replaced the object. None if it is gone."""
    path = (packages or _installed_packages()).joinpath(*target.module.split(".")).with_suffix(".py")
    if not path.is_file():
        return None
    text = path.read_text(encoding="utf-8-sig")
    body = ast.parse(text).body
    for name in target.definition.split("."):
        found = [node for node in body if isinstance(node, _DEFINITIONS) and node.name == name]
        if not found:
            return None
        node = found[-1]
        body = node.body
    first = min(each.lineno for each in (node, *node.decorator_list))
    return "\n".join(text.split("\n")[first - 1 : node.end_lineno]) + "\n"


def fingerprint(source: str | None) -> str | None:
    if source is None:
        return None
    # Within a block, a method parses as it is, whatever the indentation of its strings and comments.
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    definition = next(node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS))
    return hashlib.sha256(repr(_meaning(definition)).encode()).hexdigest()[:16]


def _meaning(value: object) -> object:
    """Not ast.dump, whose text differs between releases of Python."""
    if isinstance(value, list):
        return [_meaning(item) for item in value if not _is_bare_string(item)]
    if not isinstance(value, ast.AST):
        return value
    fields = sorted(field for field in ast.iter_fields(value) if field[0] not in _NO_EFFECT)
    return type(value).__name__, [(name, _meaning(item)) for name, item in fields if item not in (None, [])]


def _is_bare_string(node: object) -> bool:
    value = node.value if isinstance(node, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)


@cache
def _installed_packages() -> Path:
    spec = importlib.util.find_spec("transformers")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parents[1]
