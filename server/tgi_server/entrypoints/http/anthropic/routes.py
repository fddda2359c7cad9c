"""POST /v1/messages, and /v1/messages/count_tokens."""

from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.anthropic.reply import MessageReply
from tgi_server.entrypoints.http.anthropic.request import DIALECT, read_chat, read_options
from tgi_server.entrypoints.http.anthropic.schema import (
    CountTokensRequest,
    MessageEvent,
    MessagesRequest,
    OutputMessage,
    TokenCount,
)
from tgi_server.entrypoints.http.bodies import json_response, read_generation_body
from tgi_server.entrypoints.http.docs import examples
from tgi_server.entrypoints.http.endpoint import GENERATING, Endpoint
from tgi_server.entrypoints.http.service import service_of


async def create(request: Request) -> Response:
    body = await read_generation_body(request, MessagesRequest)
    service = service_of(request)
    with service.metrics.counting_refusal():
        chat, options = read_chat(body), read_options(body)
    generation = service.generate(request, [chat], options, DIALECT)
    return await MessageReply(generation, body).respond(stream=bool(body.stream))


async def count_tokens(request: Request) -> Response:
    body = await read_generation_body(request, CountTokensRequest)
    count = await service_of(request).count_tokens(request, read_chat(body), body.model, DIALECT)
    return json_response(TokenCount(count))


ENDPOINTS = (
    Endpoint(
        "POST",
        "/v1/messages",
        create,
        "Answer a conversation",
        bodies=(MessagesRequest,),
        examples=examples.CHAT,
        replies=(OutputMessage,),
        events=(MessageEvent,),
        statuses=GENERATING,
        error_forms=("anthropic",),
    ),
    Endpoint(
        "POST",
        "/v1/messages/count_tokens",
        count_tokens,
        "Count the tokens of a conversation's prompt",
        bodies=(CountTokensRequest,),
        examples=examples.COUNT_TOKENS,
        replies=(TokenCount,),
        statuses=(404, 429),
        error_forms=("anthropic",),
    ),
)
