"""POST /vertex, which answers each of Vertex AI's instances with one text."""

from typing import Annotated

from msgspec import Meta, Raw, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import GenerationBody, json_response, read_generation_body
from tgi_server.entrypoints.http.errors import BodyError
from tgi_server.entrypoints.http.hosting.batch import all_or_none, begin_batch
from tgi_server.entrypoints.http.openai import chat
from tgi_server.entrypoints.http.openai.schema import ChatRequest
from tgi_server.entrypoints.http.tgi import routes as native
from tgi_server.entrypoints.http.tgi.schema import GenerateRequest, Parameters
from tgi_server.protocol.errors import ValidationError


class GenerateInstance(Struct):
    inputs: str
    parameters: Parameters | None = None


# msgspec cannot decode a union of structs that have no tag, so each instance is parsed apart.
_EITHER = {"anyOf": [{"$ref": f"#/components/schemas/{t.__name__}"} for t in (GenerateInstance, ChatRequest)]}


class VertexRequest(Struct):
    instances: list[Annotated[Raw, Meta(extra_json_schema=_EITHER)]]


class VertexResponse(Struct):
    predictions: list[str]


async def predict(request: Request) -> Response:
    instances = (await read_generation_body(request, VertexRequest)).instances
    begin_batch(request, "instances", len(instances))
    bodies = [_read_instance(index, bytes(instance)) for index, instance in enumerate(instances)]
    return json_response(VertexResponse(await all_or_none(_text(request, body) for body in bodies)))


def _read_instance(index: int, data: bytes) -> GenerateRequest | ChatRequest:
    try:
        body = GenerationBody(data)
        if body.prompt_key(("inputs", "messages")) == "messages":
            return _one_answer(index, body.parse(ChatRequest))
        instance = body.parse(GenerateInstance)
    except BodyError as error:
        raise BodyError(error.status, f"{error} (in `instances[{index}]`)") from None
    parameters = instance.parameters or Parameters()
    if parameters.do_sample is None:  # TGI's instances sample
        parameters = replace(parameters, do_sample=True)
    return GenerateRequest(inputs=instance.inputs, parameters=parameters)


def _one_answer(index: int, body: ChatRequest) -> ChatRequest:
    if body.n not in (None, 1):
        raise ValidationError(f"`n` must be 1, as `instances[{index}]` gets one prediction. Given: {body.n}")
    return body


async def _text(request: Request, body: GenerateRequest | ChatRequest) -> str:
    if isinstance(body, ChatRequest):
        return await chat.chat_text(request, body)
    return (await native.generate_one(request, body)).generated_text
