"""POST /embed and /rerank, as Text Embeddings Inference has them."""

from typing import Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import GenerationBody, read_body, read_generation_body
from tgi_server.entrypoints.http.endpoint import Handler
from tgi_server.entrypoints.http.pooling import rerank as cohere
from tgi_server.entrypoints.http.pooling import shared
from tgi_server.entrypoints.http.pooling.shared import Inputs, PoolingBody, check_count, listed_inputs
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.pooling import tasks
from tgi_server.frontend.pooling.inputs import TO_FIT, InputOptions, Wording

_TRUNCATION = "set `truncate` to true"


class TeiBody(PoolingBody, kw_only=True):
    truncate: bool | None = None
    truncation_direction: Literal["Left", "Right", "left", "right"] | None = None

    def input_options(self) -> InputOptions:
        return InputOptions(
            prompt_name=self.prompt_name,
            truncate=TO_FIT if self.truncate else None,
            truncation_side="left" if self.truncation_direction in ("Left", "left") else "right",
        )


class EmbedRequest(TeiBody, kw_only=True):
    inputs: Inputs
    normalize: bool | None = True
    dimensions: int | None = None


class RankRequest(TeiBody, kw_only=True):
    query: str
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool | None = None


class Rank(Struct, omit_defaults=True):
    index: int
    score: float
    text: str | None = None


async def embed(request: Request) -> Response:
    body = await read_generation_body(request, EmbedRequest)
    call, inputs = shared.new_call(request, "embed", body), listed_inputs(body.inputs, "inputs")
    wording, normalize = Wording("`inputs[{}]`", _TRUNCATION), body.normalize is not False
    results = await tasks.embed(call, inputs, body.input_options(), wording, [body.dimensions])
    return await shared.reply(
        call, lambda: [call.model.embedding(each, body.dimensions, normalize).tolist() for each in results]
    )


async def rerank(request: Request) -> Response:
    """Also answers Cohere's form, which vLLM's clients send to this path."""
    raw = GenerationBody(await read_body(request))
    if raw.prompt_key(("texts", "documents")) == "documents":
        return await cohere.answer(request, raw.parse(cohere.RerankRequest))
    call = shared.new_call(request, "rerank", body := raw.parse(RankRequest))
    check_count(body.texts, "texts")
    pairs, wording = (
        [(body.query, text) for text in body.texts],
        Wording("`texts[{}]` with the query", _TRUNCATION),
    )
    scores = await tasks.score(call, pairs, body.input_options(), wording, sigmoid=not body.raw_scores)
    ranked = shared.best_first(scores)
    return await shared.reply(
        call, lambda: [Rank(at, score, body.texts[at] if body.return_text else None) for at, score in ranked]
    )


def or_main_task(generate: Handler) -> Handler:
    """Makes a route that generates serve the task of --model-id instead, if that is a pooling model."""

    async def handle(request: Request) -> Response:
        models = service_of(request).llm.replicas.pooling_models
        task = next((task for task, model in models.items() if model.is_main), "")
        return await {"embed": embed, "rerank": rerank}.get(task, generate)(request)

    return handle
