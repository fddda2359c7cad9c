"""Compares the fields of requests and responses, using both servers' OpenAPI documents."""

import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tgi_rebase import RebaseError
from tgi_rebase.tgi.checkout import Checkout, Item
from tgi_server.config.config import Config
from tgi_server.entrypoints.http.docs import openapi
from tgi_server.entrypoints.http.endpoints import endpoints

Json = dict[str, Any]

_DOCUMENT = "docs/openapi.json"
_ANY = "any"
_OPEN_OBJECT = {"type": "object"}


class _Location(NamedTuple):
    """Where a field occurs: its route, its message, and its path within that message."""

    route: str
    side: str  # request, reply or event
    path: tuple[str, ...]


class _Field(NamedTuple):
    location: _Location
    name: str  # Schema.field, which can occur at many locations
    types: frozenset[str]


def read_fields(checkout: Checkout) -> Iterator[Item]:
    config = Config.from_settings(model_id="any")
    ours: dict[_Location, set[str]] = defaultdict(set)
    for field in _fields(openapi.document(endpoints(config), config)):
        ours[field.location] |= field.types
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


def _gap(field: _Field, ours: dict[_Location, set[str]]) -> str | None:
    """Returns how this server differs from TGI on a field, or None if it is compatible."""
    route, side, path = field.location
    where = f"the {side} of {route}"
    if field.location not in ours:
        # A request value that is accepted as free-form JSON, such as a tool, covers all fields nested in it.
        ancestors = (ours.get(_Location(route, side, path[:length]), ()) for length in range(len(path)))
        return None if side == "request" and any(_ANY in types for types in ancestors) else f"not in {where}"
    our_types = ours[field.location]
    missing = sorted(kind for kind in field.types - {_ANY} if not _accepts(our_types, kind))
    # A request field must accept every type that TGI does. A response field needs only one of TGI's types.
    if side == "request":
        return f"{where} does not take {', '.join(missing)}" if missing else None
    if _ANY in field.types or any(_accepts(set(field.types), kind) for kind in our_types):
        return None
    return f"{where} has {' | '.join(sorted(our_types))}"


def _accepts(types: set[str], kind: str) -> bool:
    """Returns whether `types` accepts `kind`, directly or through a wider type."""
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
                    location = _Location(f"{method.upper()} {path}", side, ())
                    yield from _members(schemas, content["schema"], location, f"{side} of {path}", ())


def _members(
    schemas: Json, schema: Json, location: _Location, owner: str, seen: tuple[str, ...]
) -> Iterator[_Field]:
    """Yields a schema's fields recursively.

    A list's items are treated as the list itself, because TGI's document confuses the two.
    """
    for name, alternative in _alternatives(schemas, schema, owner, seen):
        within = (*seen, name)
        if isinstance(alternative.get("items"), dict):
            yield from _members(schemas, alternative["items"], location, name, within)
        for key, value in alternative.get("properties", {}).items():
            inner, title = location._replace(path=(*location.path, key)), f"{name}.{key}"
            yield _Field(inner, title, frozenset(_types(schemas, value)))
            yield from _members(schemas, value, inner, title, within)


def _alternatives(
    schemas: Json, schema: Json, name: str, seen: tuple[str, ...]
) -> Iterator[tuple[str, Json]]:
    """Yields a schema's alternatives with their names, resolving references and unions."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        if name not in seen:
            yield from _alternatives(schemas, schemas.get(name, {}), name, (*seen, name))
    elif parts := [part for key in ("allOf", "anyOf", "oneOf") for part in schema.get(key, ())]:
        for part in parts:
            yield from _alternatives(schemas, part, name, seen)
    else:
        yield name, schema


def _types(schemas: Json, schema: Json) -> Iterator[str]:
    for _, alternative in _alternatives(schemas, schema, "", ()):
        kind = alternative.get("type", _ANY)
        if "enum" in alternative:
            yield from map(json.dumps, alternative["enum"])
        elif _OPEN_OBJECT in (alternative, alternative.get("items")):
            yield _ANY
        else:
            yield from set([kind] if isinstance(kind, str) else kind) - {"null"}
