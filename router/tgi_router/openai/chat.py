"""POST /v1/chat/completions."""

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from tgi_router.bodies import json_response, read_json
from tgi_router.errors import refuse_unsupported
from tgi_router.event_stream import EventStream
from tgi_router.generation import Generation
from tgi_router.headers import final_headers
from tgi_router.openai.chat_replies import ChatReply, OlderReply
from tgi_router.openai.conversation import read_chat
from tgi_router.openai.errors import use_older_errors
from tgi_router.openai.schema import ChatRequest
from tgi_router.openai.shared import read_counts, read_options
from tgi_router.service import service_of
from tgi_text.images import take_images
from tgi_text.options import Dialect
from tgi_text.tools.offer import ToolError

_DIALECT = Dialect(prompt_field="messages", top_n_field="top_logprobs", min_new_tokens=1)


async def chat_completions(request: Request) -> Response:
    return await answer(request, await read_json(request, ChatRequest))


async def answer(request: Request, body: ChatRequest) -> Response:
    from_text_generation = body.model == "tgi" and body.repetition_penalty is not msgspec.UNSET
    if from_text_generation:
        use_older_errors(request, as_event=bool(body.stream))
    generation, n = _prepare(request, body)
    reply = (OlderReply if from_text_generation else ChatReply)(generation, body)
    if body.stream:
        return EventStream(generation, reply)
    await reply.complete(n)
    return json_response(reply.whole(), headers=final_headers(generation))


async def chat_text(request: Request, body: ChatRequest) -> str:
    """A whole answer, for the routes that have room for one text only."""
    if body.tools and body.tool_choice != "none":
        raise ToolError("`tools` cannot be used on this route, whose reply has no room for calls")
    generation, _ = _prepare(request, body)
    await generation.complete()
    generation.keep_best(1)
    return generation.choices[0].answer.text


def prompt_text(request: Request, body: ChatRequest) -> str:
    """What generation would read, tools included. It runs the template, so call it off the loop."""
    info, validator = service_of(request).ready_model()
    return validator.chat_writer.render(take_images(read_chat(body), info.image_token)[0])


def _prepare(request: Request, body: ChatRequest) -> tuple[Generation, int]:
    dialect, max_tokens = _DIALECT, body.max_tokens
    if body.max_completion_tokens is not None:
        dialect = msgspec.structs.replace(dialect, length_field="max_completion_tokens")
        max_tokens = body.max_completion_tokens
    with service_of(request).metrics.counting_refusal():
        refuse_unsupported(
            audio=body.audio,
            modalities=set(body.modalities or ()) - {"text"},
            moderation=body.moderation,
            reasoning_effort=body.reasoning_effort not in (None, "none"),
            verbosity=body.verbosity not in (None, "medium"),
            web_search_options=body.web_search_options is not None,
        )
        n, best_of = read_counts(body)
        options = read_options(body, max_tokens=max_tokens, top_n_tokens=body.top_logprobs)
        chat = read_chat(body)
    return Generation(request, [chat], options, dialect, copies=best_of), n
