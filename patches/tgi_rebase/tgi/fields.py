"""The fields of requests and replies, from both sides' OpenAPI documents."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tgi_rebase.errors import RebaseError
from tgi_rebase.tgi.checkout import Checkout
from tgi_rebase.tgi.item import Item
from tgi_server.config.config import Config
from tgi_server.entrypoints.http.docs import openapi
from tgi_server.entrypoints.http.endpoints import endpoints

Json = dict[str, Any]

_DOCUMENT = "docs/openapi.json"
_ANY = "any"
_OPEN_OBJECT = {"type": "object"}


class _Place(NamedTuple):
    route: str
    side: str  # request, reply or event
    path: tuple[str, ...]


class _Field(NamedTuple):
    place: _Place
    name: str  # its schema's and its own; many places share one
    types: frozenset[str]


def read_fields(checkout: Checkout) -> Iterator[Item]:
    config = Config.from_settings(model_id="any")
    ours: dict[_Place, set[str]] = defaultdict(set)
    for field in _fields(openapi.document(endpoints(config), config)):
        ours[field.place] |= field.types
    uses = defaultdict(list)
    try:
        for field in _fields(json.loads(checkout.text(_DOCUMENT))):
            uses[field.name].append(field)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise RebaseError(f"{checkout.path(_DOCUMENT)} is not OpenAPI ({error!r}): restore it.") from None
    for name, fields in uses.items():
        types = sorted({kind for field in fields for kind in field.types})
        gaps = (_gap(field, ours) for field in fields)
        yield Item(f"field {name}", " | ".join(types), next(filter(None, gaps), None))


def _gap(field: _Field, ours: dict[_Place, set[str]]) -> str | None:
    route, side, path = field.place
    where = f"the {side} of {route}"
    if field.place not in ours:
        # What lies below a value that we take whole, such as a tool, is taken with it.
        above = (ours.get(_Place(route, side, path[:length]), ()) for length in range(len(path)))
        return None if side == "request" and any(_ANY in types for types in above) else f"not in {where}"
    own = ours[field.place]
    missing = sorted(kind for kind in field.types - {_ANY} if not _admits(own, kind))
    # We must read all that a client may send. A reply need only be one that the client expects.
    if side == "request":
        return f"{where} does not take {', '.join(missing)}" if missing else None
    if _ANY in field.types or any(_admits(set(field.types), kind) for kind in own):
        return None
    return f"{where} has {' | '.join(sorted(own))}"


def _admits(types: set[str], kind: str) -> bool:
    wider = "string" if kind.startswith('"') else "number" if kind == "integer" else kind
    return not types.isdisjoint((kind, wider, _ANY))


def _fields(document: Json) -> Iterator[_Field]:
    schemas = document["components"]["schemas"]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            success = operation["responses"].get("200", {}).get("content", {})
            for side, content in (
                ("request", operation.get("requestBody", {}).get("content", {}).get("application/json")),
                ("reply", success.get("application/json")),
                ("event", success.get("text/event-stream")),
            ):
                if content:
                    place = _Place(f"{method.upper()} {path}", side, ())
                    yield from _members(schemas, content["schema"], place, f"{side} of {path}", ())


def _members(
    schemas: Json, schema: Json, place: _Place, owner: str, seen: tuple[str, ...]
) -> Iterator[_Field]:
    """A list's items count as the list itself, since TGI's document mistakes one for the other."""
    for name, choice in _choices(schemas, schema, owner, seen):
        within = (*seen, name)
        if isinstance(choice.get("items"), dict):
            yield from _members(schemas, choice["items"], place, name, within)
        for key, value in choice.get("properties", {}).items():
            inner, title = place._replace(path=(*place.path, key)), f"{name}.{key}"
            yield _Field(inner, title, frozenset(_types(schemas, value)))
            yield from _members(schemas, value, inner, title, within)


def _choices(schemas: Json, schema: Json, name: str, seen: tuple[str, ...]) -> Iterator[tuple[str, Json]]:
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name not in seen:
            yield from _choices(schemas, schemas.get(name, {}), name, (*seen, name))
    elif parts := [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]:
        for part in parts:
            yield from _choices(schemas, part, name, seen)
    else:
        yield name, schema


def _types(schemas: Json, schema: Json) -> Iterator[str]:
    for _, choice in _choices(schemas, schema, "", ()):
        kind = choice.get("type", _ANY)
        if "enum" in choice:
            yield from map(json.dumps, choice["enum"])
        elif _OPEN_OBJECT in (choice, choice.get("items")):
            yield _ANY
        else:
            yield from set([kind] if isinstance(kind, str) else kind) - {"null"}
