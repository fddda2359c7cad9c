"""Reads JSON bodies within the server's limits, and writes JSON replies."""

import codecs
from array import array
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.errors import BodyError
from tgi_server.entrypoints.http.service import service_of
from tgi_server.entrypoints.http.tgi.schema import Parameters
from tgi_server.frontend.admission import Budget
from tgi_server.frontend.request_fields import NEUTRAL_VALUES, refuse_unused_fields, unused_field
from tgi_server.protocol.errors import ValidationError

BodyT = TypeVar("BodyT")
StructT = TypeVar("StructT", bound=msgspec.Struct)

JSON = "application/json"
# Twice what a JSON schema may have, and far below what would exhaust the stack of anything that reads it.
MAX_DEPTH = 128

# Smaller bodies are not counted, so that large uploads which never end cannot shut them out.
_SMALL_BODY_BYTES = 2**16
_NULL = msgspec.Raw(b"null")
_STEP_OF_BRACKET = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1
_PLAIN_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}"')


class GenerationBody:
    """The body of a request for generation, in which a field that the route would ignore is refused.

    It is decoded once. One more pass, which builds no values, finds the names of its fields.
    """

    def __init__(self, data: bytes) -> None:
        _check_depth(data)
        self._data = data

    @cached_property
    def fields(self) -> dict[str, msgspec.Raw]:
        return _decode(self._data, dict[str, msgspec.Raw])

    def prompt_key(self, keys: Sequence[str]) -> str:
        """Returns the first of `keys` that is set. Trying each schema in turn would hide the real mistake."""
        for key in keys:
            if self.fields.get(key, _NULL) != _NULL:
                return key
        raise BodyError(422, f"Input validation error: one of `{'`, `'.join(keys)}` is required")

    def parse(self, schema: type[StructT]) -> StructT:
        body, used = _decode(self._data, schema), schema.__struct_fields__
        unused = _decode_unused(self.fields, used)
        if "parameters" in used:
            parameters = _decode(self.fields.get("parameters", _NULL), dict[str, msgspec.Raw] | None) or {}
            names = Parameters.__struct_fields__
            refuse_unused_fields(_decode_unused(parameters, names), names)
            if (name := unused_field(unused, used)) in names:
                raise ValidationError(f"`{name}` must be inside `parameters`")
        refuse_unused_fields(unused, used)
        return body


async def read_generation_body(request: Request, schema: type[StructT]) -> StructT:
    return GenerationBody(await read_body(request)).parse(schema)


async def read_json(request: Request, schema: type[BodyT]) -> BodyT:
    return parse_json(await read_body(request), schema)


async def read_body(request: Request) -> bytes:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != JSON and not media_type.endswith("+json"):
        raise BodyError(415, f"The request needs the header `Content-Type: {JSON}`")
    service = service_of(request)
    data = await _read_bytes(request, service.config.server.payload_limit, service.uploads)
    request.state.body_bytes = len(data)
    return data.removeprefix(codecs.BOM_UTF8)  # as in a file saved on Windows, and sent with curl


def parse_json(data: bytes, schema: type[BodyT]) -> BodyT:
    _check_depth(data)
    return _decode(data, schema)


def _decode_unused(fields: Mapping[str, msgspec.Raw], used: Sequence[str]) -> dict[str, Any]:
    return {
        name: _decode(value, Any)
        for name, value in fields.items()
        if name in NEUTRAL_VALUES and name not in used
    }


def _decode(data: bytes | msgspec.Raw, schema: Any) -> Any:
    try:
        return msgspec.json.decode(data, type=schema)
    except msgspec.ValidationError as error:
        raise BodyError(422, f"Input validation error: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BodyError(400, f"The request body is not valid JSON: {error}") from None


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, JSON)


def _check_depth(data: bytes) -> None:
    """Works on the bytes, so that it covers fields that a schema ignores. Each pass is linear, and in C."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEP_OF_BRACKET, _PLAIN_BYTES).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    if MAX_DEPTH + 1 in accumulate(array("b", outside_strings)):
        raise BodyError(400, f"The request body must nest at most {MAX_DEPTH} levels of lists and objects")


async def _read_bytes(request: Request, limit: int, uploads: Budget) -> bytes:
    too_large = BodyError(413, f"The request body is larger than the payload limit of {limit} bytes")
    # The HTTP parser has checked that the header is a number. A chunked body comes without one.
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data, taken, tenant = bytearray(), 0, tenant_of(request)
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
            if len(data) > _SMALL_BODY_BYTES:
                uploads.take(len(data) - taken, tenant)
                taken = len(data)
    finally:
        uploads.release(taken, tenant)
    return bytes(data)


def refuse_fields(body: object, fixes: dict[str, str]) -> None:
    """Refuses the first of the body's fields that is set, of those that `fixes` has advice for."""
    for name, fix in fixes.items():
        if getattr(body, name):
            raise ValidationError(f"`{name}` is not supported here: {fix}")
