"""KServe's v2 routes, in TGI's form. A name in a path means the base model, unless it is an adapter's."""

from typing import Annotated

from msgspec import Meta, Struct
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response, read_generation_body
from tgi_server.entrypoints.http.hosting.batch import all_or_none, begin_batch
from tgi_server.entrypoints.http.service import service_of
from tgi_server.entrypoints.http.tgi import routes as native
from tgi_server.entrypoints.http.tgi.schema import GenerateRequest, Parameters
from tgi_server.protocol.errors import ValidationError
from tgi_server.utils.version import VERSION


class Tensor(Struct):
    """`data` is a text's UTF-8 bytes."""

    name: str
    shape: list[int]
    datatype: str
    data: list[Annotated[int, Meta(ge=0, le=255)]]


class RequestedOutput(Struct):
    name: str


class InferenceRequest(Struct):
    id: str
    inputs: list[Tensor]
    outputs: list[RequestedOutput]
    parameters: Parameters = Parameters(do_sample=True)


class InferenceResponse(Struct):
    id: str
    outputs: list[Tensor]


class Liveness(Struct):
    live: bool = True


class Readiness(Liveness):
    """TGI says `live` here too, and KServe's clients read `ready`."""

    ready: bool = True


class Metadata(Struct):
    name: str
    version: str
    extensions: list[str]


class _Utf8Error(ValidationError):
    error_type = "utf8"


class _LengthMismatchError(ValidationError):
    error_type = "length mismatch"


async def live(request: Request) -> Response:
    service_of(request).check_live()
    return json_response(Liveness())


async def ready(request: Request) -> Response:
    service_of(request).ready_model()
    return json_response(Readiness())


async def server_metadata(request: Request) -> Response:
    return json_response(Metadata("tgi-hpu", VERSION, ["health", "models", "metrics"]))


async def model_metadata(request: Request) -> Response:
    path = request.path_params
    return json_response(Metadata(path["model_name"], path["model_version"], ["infer", "ready"]))


async def infer(request: Request) -> Response:
    body = await read_generation_body(request, InferenceRequest)
    begin_batch(request, "inputs", len(body.inputs))
    prompts = [_text(index, tensor) for index, tensor in enumerate(body.inputs)]
    if len(body.outputs) != len(prompts):
        raise _LengthMismatchError(
            f"`outputs` must name one output for each of the {len(prompts)} `inputs`. "
            f"Given: {len(body.outputs)}"
        )
    name = request.path_params["model_name"]
    answers = await all_or_none(
        native.generate_one(request, GenerateRequest(inputs=prompt, parameters=body.parameters, model=name))
        for prompt in prompts
    )
    outputs = [
        _tensor(output.name, answer.generated_text)
        for output, answer in zip(body.outputs, answers, strict=True)
    ]
    return json_response(InferenceResponse(body.id, outputs))


def _text(index: int, tensor: Tensor) -> str:
    try:
        return bytes(tensor.data).decode()
    except UnicodeDecodeError as error:
        raise _Utf8Error(f"`inputs[{index}].data` must be UTF-8, and byte {error.start} is not") from None


def _tensor(name: str, text: str) -> Tensor:
    data = text.encode()
    return Tensor(name, [1, len(data)], "BYTES", list(data))
