"""POST /invocations: the one route that SageMaker calls stands for three."""

from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import read_body
from tgi_server.entrypoints.http.failures import use_openai_errors
from tgi_server.entrypoints.http.generation_bodies import parse_generation_body
from tgi_server.entrypoints.http.hosting.shapes import prompt_key
from tgi_server.entrypoints.http.openai import chat, completions
from tgi_server.entrypoints.http.openai.schema import ChatRequest, CompletionRequest
from tgi_server.entrypoints.http.tgi import routes as native
from tgi_server.entrypoints.http.tgi.schema import GenerateOrStreamRequest


async def invocations(request: Request) -> Response:
    data = await read_body(request)
    key = prompt_key(data, ("inputs", "messages", "prompt"))
    if key == "inputs":
        return await native.answer(request, parse_generation_body(data, GenerateOrStreamRequest))
    use_openai_errors(request, True)
    if key == "messages":
        return await chat.answer(request, parse_generation_body(data, ChatRequest))
    return await completions.answer(request, parse_generation_body(data, CompletionRequest))
