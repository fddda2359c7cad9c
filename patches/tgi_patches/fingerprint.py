"""Fingerprints the transformers code that patches depend on, to detect when a release changes it.

A fingerprint is a digest of the syntax tree, so comments, docstrings, annotations and layout do not affect
it.
"""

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
_IGNORED_FIELDS = ("annotation", "ctx", "kind", "returns", "type_comment")

# The recorded fingerprints, by transformers release and then by target.
Records = dict[str, dict[str, str]]


def installed_release() -> str:
    return importlib.metadata.version("transformers")


@cache
def read_records() -> Records:
    return json.loads(files("tgi_patches").joinpath("records.json").read_bytes())


def is_recorded(target: Target) -> bool:
    """Returns whether the installed code of a target matches its fingerprint in any recorded release."""
    digest = fingerprint(source_of(target))
    return digest is not None and any(each.get(str(target)) == digest for each in read_records().values())


def source_of(target: Target, packages: Path | None = None) -> str | None:
    """Returns a target's source code, or None if the target does not exist.

    It reads the file, because a decorator or a patch may have replaced the imported object.
    """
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
    # Wrapping a method in a block lets it parse without dedenting, which its strings and comments could
    # defeat.
    tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
    definition = next(node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS))
    return hashlib.sha256(repr(_canonical(definition)).encode()).hexdigest()[:16]


def _canonical(value: object) -> object:
    """Returns a canonical form of a syntax tree. `ast.dump` is unsuitable, as it varies between Pythons."""
    if isinstance(value, list):
        return [_canonical(item) for item in value if not _is_bare_string(item)]
    if not isinstance(value, ast.AST):
        return value
    fields = sorted(field for field in ast.iter_fields(value) if field[0] not in _IGNORED_FIELDS)
    return type(value).__name__, [(name, _canonical(item)) for name, item in fields if item not in (None, [])]


def _is_bare_string(node: object) -> bool:
    value = node.value if isinstance(node, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)


@cache
def _installed_packages() -> Path:
    spec = importlib.util.find_spec("transformers")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parents[1]
