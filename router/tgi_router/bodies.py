"""JSON in and JSON out."""

from collections.abc import Mapping
from typing import TypeVar

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tgi_router.errors import BodyError
from tgi_router.service import service_of

BodyT = TypeVar("BodyT")

JSON = "application/json"


async def read_json(request: Request, schema: type[BodyT]) -> BodyT:
    media_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if media_type != JSON and not media_type.endswith("+json"):
        raise BodyError(415, f"The request needs the header `Content-Type: {JSON}`")
    return parse_json(await _read_bytes(request, service_of(request).config.payload_limit), schema)


def parse_json(data: bytes, schema: type[BodyT]) -> BodyT:
    try:
        return msgspec.json.decode(data, type=schema)
    except msgspec.ValidationError as error:
        raise BodyError(422, f"Input validation error: {error}") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BodyError(400, f"The request body is not valid JSON: {error}") from None
    except RecursionError:
        raise BodyError(400, "The request body is nested too deeply") from None


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, JSON)


async def _read_bytes(request: Request, limit: int) -> bytes:
    too_large = BodyError(413, f"The request body is larger than the payload limit of {limit} bytes")
    # The HTTP parser has checked that the header is a number. A chunked body comes without one.
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > limit:
            raise too_large
    return bytes(data)
