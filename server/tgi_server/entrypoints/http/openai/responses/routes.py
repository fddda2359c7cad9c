"""POST /v1/responses, and the routes that read and delete what it stores."""

from functools import partial
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.bodies import JSON, json_response, read_generation_body
from tgi_server.entrypoints.http.docs import examples
from tgi_server.entrypoints.http.endpoint import GENERATING, Endpoint
from tgi_server.entrypoints.http.openai.responses.items import read_items
from tgi_server.entrypoints.http.openai.responses.reply import ResponseReply
from tgi_server.entrypoints.http.openai.responses.request import read_request
from tgi_server.entrypoints.http.openai.responses.schema import (
    DeletedResponse,
    InputTokens,
    Item,
    ItemList,
    ResponseEvent,
    ResponseObject,
    ResponsesRequest,
)
from tgi_server.entrypoints.http.service import service_of
from tgi_server.protocol.errors import ValidationError


class _Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def create(request: Request) -> Response:
    body = await read_generation_body(request, ResponsesRequest)
    service = service_of(request)
    with service.metrics.counting_refusal():
        earlier, inputs = _conversation(request, body)
        chat, options, dialect = read_request(body, earlier + inputs)
    generation = service.generate(request, [chat], options, dialect)
    save = partial(service.responses.add, tenant_of(request), inputs=inputs)
    return await ResponseReply(generation, body, save).respond(stream=bool(body.stream))


async def count_input_tokens(request: Request) -> Response:
    body = await read_generation_body(request, ResponsesRequest)
    earlier, inputs = _conversation(request, body)
    chat, _, dialect = read_request(body, earlier + inputs)
    count = await service_of(request).count_tokens(request, chat, body.model, dialect)
    return json_response(InputTokens(count))


async def retrieve(request: Request) -> Response:
    if request.query_params.get("stream", "false").lower() != "false":
        raise ValidationError("`stream` is not supported for a stored response: leave it out")
    stored = service_of(request).responses.response(tenant_of(request), request.path_params["id"])
    return Response(stored, media_type=JSON)


async def delete(request: Request) -> Response:
    service_of(request).responses.delete(tenant_of(request), response_id := request.path_params["id"])
    return json_response(DeletedResponse(response_id))


async def input_items(request: Request) -> Response:
    try:
        page = msgspec.convert(dict(request.query_params), _Page, strict=False)
    except msgspec.ValidationError as error:
        raise ValidationError(str(error)) from None
    items = service_of(request).responses.input_items(tenant_of(request), request.path_params["id"])
    if page.order == "desc":
        items.reverse()
    ids = [item.id or "" for item in items]
    if page.after is not None and page.after not in ids:
        raise ValidationError("`after` must be the id of one of this response's input items")
    start = 0 if page.after is None else ids.index(page.after) + 1
    end = start + page.limit
    shown = ids[start:end] or [""]
    return json_response(ItemList(items[start:end], shown[0], shown[-1], has_more=end < len(items)))


def _conversation(request: Request, body: ResponsesRequest) -> tuple[list[Item], list[Item]]:
    """Returns the items of the earlier responses, and the request's own."""
    store, owner = service_of(request).responses, tenant_of(request)
    earlier = store.history(owner, body.previous_response_id) if body.previous_response_id else []
    return earlier, list(read_items(body.input, store.item_finder(owner)))


_endpoint = partial(Endpoint, error_forms=("openai",))
ENDPOINTS = (
    _endpoint(
        "POST",
        "/v1/responses",
        create,
        "Create a response",
        bodies=(ResponsesRequest,),
        examples=examples.RESPONSE,
        replies=(ResponseObject,),
        events=(ResponseEvent,),
        statuses=GENERATING,
    ),
    _endpoint(
        "POST",
        "/v1/responses/input_tokens",
        count_input_tokens,
        "Count the tokens of a response's prompt",
        bodies=(ResponsesRequest,),
        examples=examples.INPUT_TOKENS,
        replies=(InputTokens,),
        statuses=(404, 429),
    ),
    _endpoint(
        "GET",
        "/v1/responses/{id}",
        retrieve,
        "Read a stored response",
        replies=(ResponseObject,),
        statuses=(422,),
    ),
    _endpoint("DELETE", "/v1/responses/{id}", delete, "Delete a stored response", replies=(DeletedResponse,)),
    _endpoint(
        "GET",
        "/v1/responses/{id}/input_items",
        input_items,
        "List the items that a stored response was generated from",
        replies=(ItemList,),
        statuses=(422,),
    ),
)
