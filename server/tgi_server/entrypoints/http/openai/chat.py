"""POST /v1/chat/completions."""

from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import GenerationBody, read_body
from tgi_server.entrypoints.http.error_responses import use_text_generation_errors
from tgi_server.entrypoints.http.openai.chat_replies import ChatReply, TextGenerationReply
from tgi_server.entrypoints.http.openai.conversation import echoed_text, read_chat, read_thinking_budget
from tgi_server.entrypoints.http.openai.schema import ChatRequest
from tgi_server.entrypoints.http.openai.shared import read_options
from tgi_server.entrypoints.http.responses import EventStream
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.async_llm import Generation
from tgi_server.frontend.chat.renderer import Chat
from tgi_server.frontend.images import extract_images
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.tool_calls.tool_set import ToolError

_DIALECT = Dialect(
    prompt_field="messages", top_n_field="top_logprobs", min_new_tokens=1, uses_generation_config=True
)
# The text-generation client has no user agent of its own, but it alone sends all of these, set or not.
_TEXT_GENERATION_FIELDS = {
    *("repetition_penalty", "frequency_penalty", "presence_penalty"),
    *("logit_bias", "logprobs", "top_logprobs"),
    *("max_tokens", "n", "seed", "stream", "temperature", "top_p", "tools", "tool_choice"),
}
_OTHER_CLIENTS = ("OpenAI/", "AsyncOpenAI/")


async def chat_completions(request: Request) -> Response:
    raw = GenerationBody(await read_body(request))
    body = raw.parse(ChatRequest)
    from_text_generation = (
        body.model == "tgi"
        and not request.headers.get("user-agent", "").startswith(_OTHER_CLIENTS)
        and raw.fields.keys() >= _TEXT_GENERATION_FIELDS
    )
    return await answer(request, body, from_text_generation=from_text_generation)


async def answer(request: Request, body: ChatRequest, *, from_text_generation: bool = False) -> Response:
    if from_text_generation:
        use_text_generation_errors(request, as_event=bool(body.stream))
    generation = _prepare(request, body)
    reply = (TextGenerationReply if from_text_generation else ChatReply)(generation, body)
    if body.stream:
        return EventStream(generation, reply)
    return await reply.complete()


async def chat_text(request: Request, body: ChatRequest) -> str:
    """Returns the text of a whole answer, for the routes whose reply holds nothing else."""
    if body.tools and body.tool_choice != "none":
        raise ToolError("`tools` cannot be used on this route, whose reply has no room for calls")
    generation = _prepare(request, body)
    await generation.complete()
    return echoed_text(body) + generation.choices[0].answer.text


def escaped_prompt(request: Request, body: ChatRequest) -> str:
    """Returns what generation would tokenize. It runs the template, so call it off the loop."""
    info, validator = service_of(request).ready_model()
    chat, _ = extract_images(read_chat(body), info.image_marker, info.image_refusal)
    return validator.chat_renderer.render_escaped(chat)


def read_request(body: ChatRequest) -> tuple[Chat, Options, Dialect]:
    dialect, max_tokens = _DIALECT, body.max_tokens
    if body.max_completion_tokens is not None:
        dialect = replace(dialect, length_field="max_completion_tokens")
        max_tokens = body.max_completion_tokens
    options = read_options(body, max_tokens=max_tokens, top_n_tokens=body.top_logprobs)
    if (budget := read_thinking_budget(body)) is not None:
        options = replace(options, thinking_token_budget=budget)
    return read_chat(body), options, dialect


def _prepare(request: Request, body: ChatRequest) -> Generation:
    with service_of(request).metrics.counting_refusal():
        chat, options, dialect = read_request(body)
    return service_of(request).generate(request, [chat], options, dialect)
