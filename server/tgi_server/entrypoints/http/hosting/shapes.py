"""Telling from its keys which route a body is meant for."""

from collections.abc import Sequence

from msgspec import Raw, Struct

from tgi_server.entrypoints.http.bodies import parse_json
from tgi_server.entrypoints.http.errors import BodyError

_ABSENT = Raw(b"null")


class _Keys(Struct):
    inputs: Raw = _ABSENT
    messages: Raw = _ABSENT
    prompt: Raw = _ABSENT


def prompt_key(data: bytes, keys: Sequence[str]) -> str:
    """The first of `keys` that the body has. Trying each schema in turn would lose the real mistake."""
    found = parse_json(data, _Keys)
    for key in keys:
        if getattr(found, key) != _ABSENT:
            return key
    raise BodyError(422, f"Input validation error: one of `{'`, `'.join(keys)}` is required")
