"""The unit in which interfaces are compared."""

from typing import NamedTuple


class Item(NamedTuple):
    name: str  # its first word is its kind, as in `flag --port`
    form: str  # what counts as a change: a type, a default, a signature
    gap: str | None  # why we do not implement it in this form; None if we do
