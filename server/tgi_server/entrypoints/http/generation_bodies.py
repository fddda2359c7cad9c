"""Parsing of the bodies that ask for generation, where a field that a route would ignore is refused."""

from typing import Any, TypeVar

from msgspec import Raw, Struct
from starlette.requests import Request

from tgi_server.entrypoints.http.bodies import parse_json, read_body
from tgi_server.entrypoints.http.tgi.schema import Parameters
from tgi_server.frontend.request_fields import NEUTRAL_VALUES, refuse_unused_fields, unused_field
from tgi_server.protocol.errors import ValidationError

BodyT = TypeVar("BodyT", bound=Struct)


async def read_generation_body(request: Request, schema: type[BodyT]) -> BodyT:
    return parse_generation_body(await read_body(request), schema)


def parse_generation_body(data: bytes, schema: type[BodyT]) -> BodyT:
    body, used = parse_json(data, schema), schema.__struct_fields__
    given = _known_fields(data)
    if "parameters" in used:
        refuse_unused_fields(given.get("parameters") or {}, Parameters.__struct_fields__)
        if (name := unused_field(given, used)) in Parameters.__struct_fields__:
            raise ValidationError(f"`{name}` must be inside `parameters`")
    refuse_unused_fields(given, used)
    return body


def _known_fields(data: bytes) -> dict[str, Any]:
    fields = parse_json(data, dict[str, Raw])
    return {
        name: parse_json(bytes(value), object) for name, value in fields.items() if name in NEUTRAL_VALUES
    }
