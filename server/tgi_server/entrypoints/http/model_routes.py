"""GET /v1/models, and POST /chat_tokenize, which shows the prompt that a chat becomes."""

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.bodies import json_response, read_generation_body
from tgi_server.entrypoints.http.openai import chat
from tgi_server.entrypoints.http.openai.schema import ChatRequest
from tgi_server.entrypoints.http.service import service_of
from tgi_server.entrypoints.http.tgi.schema import SimpleToken
from tgi_server.frontend.chat.escaping import unescape


class ModelInfo(Struct):
    id: str
    owned_by: str
    max_model_len: int  # vLLM's
    object: str = "model"
    created: int = 0


class ModelList(Struct):
    data: list[ModelInfo]
    object: str = "list"


class ChatTokenizeResponse(Struct):
    tokenize_response: list[SimpleToken]
    templated_text: str


async def models(request: Request) -> Response:
    return json_response(ModelList([describe_model(request, name) for name in _names(request)]))


async def model(request: Request) -> Response:
    if (name := request.path_params["model"]) not in (names := _names(request)):
        raise HTTPException(
            404, f"No such model: this server has `{names[0]}`, and the adapters of /v1/models"
        )
    return json_response(describe_model(request, name))


async def chat_tokenize(request: Request) -> Response:
    body = await read_generation_body(request, ChatRequest)
    service = service_of(request)
    tokenizer = service.ready_model().validator.tokenizer
    service.adapters.refuse_unknown_result(body.model, tenant_of(request))

    def reply() -> Response:
        text = chat.escaped_prompt(request, body)
        spans = tokenizer.spans(text, add_special_tokens=bool(body.add_special_tokens))
        return json_response(ChatTokenizeResponse([SimpleToken(*span) for span in spans], unescape(text)))

    return await service.tokenize(request, reply)


def describe_model(request: Request, name: str) -> ModelInfo:
    service = service_of(request)
    for pooling in service.llm.replicas.pooling_models.values():
        if name in pooling.names:
            return ModelInfo(name, pooling.names[0], pooling.info.max_tokens)
    return ModelInfo(name, service.config.model_names[0], service.llm.model.info.max_total_tokens)


def _names(request: Request) -> list[str]:
    service = service_of(request)
    service.ready_model()
    beside = [each.names[0] for each in service.llm.replicas.pooling_models.values() if not each.is_main]
    return [*service.config.model_names, *beside, *sorted(service.adapters.visible_to(tenant_of(request)))]
