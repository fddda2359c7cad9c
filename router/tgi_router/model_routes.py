"""What the model is called, and the prompt that it would get: /v1/models and /chat_tokenize."""

from msgspec import Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from tgi_router.bodies import json_response, read_json
from tgi_router.native.schema import SimpleToken
from tgi_router.openai import chat
from tgi_router.openai.schema import ChatRequest
from tgi_router.service import service_of
from tgi_text.tokenizer import TextTokenizer


class ModelInfo(Struct):
    id: str
    owned_by: str
    object: str = "model"
    created: int = 0


class ModelList(Struct):
    data: list[ModelInfo]
    object: str = "list"


class ChatTokenizeResponse(Struct):
    tokenize_response: list[SimpleToken]
    templated_text: str


async def models(request: Request) -> Response:
    return json_response(ModelList([_served(request)]))


async def model(request: Request) -> Response:
    served = _served(request)
    if request.path_params["model"] != served.id:
        raise HTTPException(404, f"No such model: this server has only `{served.id}`")
    return json_response(served)


async def chat_tokenize(request: Request) -> Response:
    body = await read_json(request, ChatRequest)
    service = service_of(request)
    tokenizer = service.ready_model().validator.tokenizer

    def reply() -> Response:
        text = chat.prompt_text(request, body)
        return json_response(ChatTokenizeResponse(template_tokens(tokenizer, text), text))

    return await service.tokenize(request, reply)


def template_tokens(tokenizer: TextTokenizer, text: str) -> list[SimpleToken]:
    """A template writes its own special tokens. Those that the tokenizer adds cover no text, and go."""
    spans = tokenizer.spans(text)
    return [SimpleToken(*span) for span in spans if span.text or span.id not in tokenizer.special_tokens]


def _served(request: Request) -> ModelInfo:
    model_id = service_of(request).ready_model().info.model_id
    return ModelInfo(model_id, owned_by=model_id)
