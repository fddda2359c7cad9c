"""Reads a TGI source tree as text, and defines the items that are extracted from it."""

import re
from pathlib import Path
from typing import NamedTuple

from tgi_rebase import RebaseError


class Item(NamedTuple):
    """One element of TGI's interface, such as a route, a flag or a metric."""

    name: str  # starts with the kind of item, as in `flag --port`
    form: str  # its type, default or signature; a difference counts as a change
    gap: str | None  # how this server differs, or None if it implements the item in this form


_STRING_OR_COMMENT = re.compile(r'("(?:[^"\\]|\\.)*"|\'"\')|//[^\n]*|/\*.*?\*/', re.DOTALL)
_TESTS = re.compile(r"^#\[cfg\(test\)\]\s*mod \w+ \{.*", re.DOTALL | re.MULTILINE)


class Checkout:
    """A TGI source tree. Nothing in it is built or run."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, name: str) -> Path:
        if not (self.root / name).exists():
            raise RebaseError(f"{self.root} has no {name}: give the root of a checkout of TGI 2.3 or later.")
        return self.root / name

    def text(self, name: str) -> str:
        return _read(self.path(name))

    def rust(self, folder: str) -> str:
        """Returns all Rust code in a folder, without comments and tests."""
        texts = (_TESTS.sub("", _read(path)) for path in sorted(self.path(folder).rglob("*.rs")))
        return "\n".join(_STRING_OR_COMMENT.sub(lambda match: match[1] or "", text) for text in texts)


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace")
