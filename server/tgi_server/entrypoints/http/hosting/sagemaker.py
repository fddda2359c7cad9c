"""POST /invocations, SageMaker's one route, which takes the bodies of `/`, chat and completions."""

from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import GenerationBody, read_body
from tgi_server.entrypoints.http.error_responses import use_error_form
from tgi_server.entrypoints.http.openai import chat, completions
from tgi_server.entrypoints.http.openai.schema import ChatRequest, CompletionRequest
from tgi_server.entrypoints.http.tgi import routes as native
from tgi_server.entrypoints.http.tgi.schema import GenerateOrStreamRequest


async def invocations(request: Request) -> Response:
    body = GenerationBody(await read_body(request))
    key = body.prompt_key(("inputs", "messages", "prompt"))
    if key == "inputs":
        return await native.answer(request, body.parse(GenerateOrStreamRequest))
    use_error_form(request, "openai")
    if key == "messages":
        return await chat.answer(request, body.parse(ChatRequest))
    return await completions.answer(request, body.parse(CompletionRequest))
