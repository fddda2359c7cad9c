"""POST /, /generate, /generate_stream and /tokenize."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.bodies import json_response, read_generation_body, read_json
from tgi_server.entrypoints.http.responses import EventStream, build_reply, final_headers
from tgi_server.entrypoints.http.service import service_of
from tgi_server.entrypoints.http.tgi.parameters import DIALECT, ID_DIALECT, read_best_of, read_options
from tgi_server.entrypoints.http.tgi.replies import IdReply, Reply
from tgi_server.entrypoints.http.tgi.schema import (
    GenerateOrStreamRequest,
    GenerateRequest,
    GenerateResponse,
    SimpleToken,
)
from tgi_server.frontend.async_llm import Generation
from tgi_server.protocol.adapters import names_adapter
from tgi_server.protocol.errors import ValidationError


async def generate_or_stream(request: Request) -> Response:
    return await answer(request, await read_generation_body(request, GenerateOrStreamRequest))


async def answer(request: Request, body: GenerateOrStreamRequest) -> Response:
    """Answers in the Inference API's form: a list, whose text starts with the prompt by default."""
    generation, reply = _prepare(request, body, stream=body.stream, full_text_by_default=True)
    if body.stream:
        return EventStream(generation, reply)
    return json_response([await _complete(generation, reply)], headers=final_headers(generation))


async def generate(request: Request) -> Response:
    generation, reply = _prepare(request, await read_generation_body(request, GenerateRequest), stream=False)
    return json_response(await _complete(generation, reply), headers=final_headers(generation))


async def generate_one(request: Request, body: GenerateRequest) -> GenerateResponse:
    return await _complete(*_prepare(request, body, stream=False))


async def generate_stream(request: Request) -> Response:
    return EventStream(*_prepare(request, await read_generation_body(request, GenerateRequest), stream=True))


async def tokenize(request: Request) -> Response:
    body = await read_json(request, GenerateRequest)
    service = service_of(request)
    if service.config.server.skip_tokenizer_in_tgi:
        raise ValidationError("/tokenize is off, as SKIP_TOKENIZER_IN_TGI is set: `inputs` is already ids")
    tokenizer = service.ready_model().validator.tokenizer
    return await service.tokenize(
        request, lambda: json_response([SimpleToken(*span) for span in tokenizer.spans(body.inputs)])
    )


async def _complete(generation: Generation, reply: Reply) -> GenerateResponse:
    await generation.complete()
    tokens = generation.generated_tokens + (
        generation.prompt_tokens if generation.options.score_prompt else 0
    )
    return await build_reply(tokens, lambda: reply.whole(generation.choices[0], generation.discarded))


def _prepare(
    request: Request, body: GenerateRequest, *, stream: bool, full_text_by_default: bool = False
) -> tuple[Generation, Reply]:
    parameters, service = body.parameters, service_of(request)
    dialect, reply_type = (
        (ID_DIALECT, IdReply) if service.config.server.skip_tokenizer_in_tgi else (DIALECT, Reply)
    )
    with service.metrics.counting_refusal():
        best_of = read_best_of(parameters, service.config.server.max_best_of, stream=stream)
        options = replace(read_options(parameters, stream=stream), best_of=best_of)
    # Clients of these routes put any name there, so an unknown one is no error, unless it is a job's result.
    if body.model is not None and names_adapter(body.model, service.adapters.visible_to(tenant_of(request))):
        options = replace(options, model=body.model)
    generation = service.generate(request, [body.inputs], options, dialect)
    full_text = full_text_by_default if parameters.return_full_text is None else parameters.return_full_text
    reply = reply_type(
        generation.tokenizer,
        prefix=body.inputs if full_text else "",
        with_details=bool(parameters.details or parameters.decoder_input_details),
    )
    return generation, reply
