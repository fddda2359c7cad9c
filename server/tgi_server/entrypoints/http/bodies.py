"""JSON in and JSON out."""

import codecs
from array import array
from collections.abc import Mapping
from itertools import accumulate
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.errors import BodyError
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.admission import Budget

BodyT = TypeVar("BodyT")

JSON = "application/json"
# Twice what a JSON schema may have, and far below what would exhaust the stack of anything that reads it.
MAX_DEPTH = 128

# These are not counted, so that large uploads which never end cannot shut them out.
_SMALL_BODY_BYTES = 2**16
_STEP_OF_BRACKET = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # 1 and -1
_PLAIN_BYTES = bytes(byte for byte in range(256) if byte not in b'[{]}"')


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
    if _is_too_deep(data):
        raise BodyError(400, f"The request body must nest at most {MAX_DEPTH} levels of lists and objects")
    try:
        return msgspec.json.decode(data, type=schema)
    except msgspec.ValidationError as error:
        raise BodyError(422, f"Input validation error: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BodyError(400, f"The request body is not valid JSON: {error}") from None


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, JSON)


def _is_too_deep(data: bytes) -> bool:
    """On the bytes, so that it covers the fields that a schema ignores. Each pass is linear, and in C."""
    if data.count(b"[") + data.count(b"{") <= MAX_DEPTH:
        return False
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = unescaped.translate(_STEP_OF_BRACKET, _PLAIN_BYTES).replace(b'""', b"")
    outside_strings = b"".join(marks.split(b'"')[::2])
    return MAX_DEPTH + 1 in accumulate(array("b", outside_strings))


async def _read_bytes(request: Request, limit: int, uploads: Budget) -> bytes:
    too_large = BodyError(413, f"The request body is larger than the payload limit of {limit} bytes")
    # The HTTP parser has checked that the header is a number. A chunked body comes without one.
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data, taken = bytearray(), 0
    try:
        async for chunk in request.stream():
            data += chunk
            if len(data) > limit:
                raise too_large
            if len(data) > _SMALL_BODY_BYTES:
                uploads.take(len(data) - taken)
                taken = len(data)
    finally:
        uploads.give_back(taken)
    return bytes(data)
