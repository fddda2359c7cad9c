"""POST /v1/rerank and /v2/rerank in Cohere's form, and vLLM's /score."""

import time
import uuid
from typing import Annotated, Any

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response, read_generation_body, refuse_fields
from tgi_server.entrypoints.http.pooling import shared
from tgi_server.entrypoints.http.pooling.shared import PoolingUsage, VllmBody, check_count
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.pooling import tasks
from tgi_server.frontend.pooling.inputs import TO_FIT, Wording
from tgi_server.protocol.errors import ValidationError

_REFUSED = {
    "max_chunks_per_doc": "split long documents, or send `max_tokens_per_doc`",
    "relevant_spans": "leave it out",
}

Texts = str | list[str]


class RerankRequest(VllmBody, kw_only=True):
    query: str
    documents: list[str | dict[str, Any]]
    top_n: Annotated[int, Meta(ge=0)] | None = None  # 0 returns all
    return_documents: bool | None = None
    rank_fields: list[str] | None = None  # of a document that is an object
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    # These are read only to be refused.
    max_chunks_per_doc: int | None = None
    relevant_spans: Any = None


class RerankResult(Struct, omit_defaults=True):
    index: int
    relevance_score: float
    document: dict[str, Any] | None = None


class RerankResponse(Struct):
    id: str
    model: str
    results: list[RerankResult]
    usage: PoolingUsage


class ScoreRequest(VllmBody, kw_only=True):
    """Each side has three names, from one release of vLLM or another."""

    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None


class Score(Struct):
    index: int
    score: float
    object: str = "score"


class ScoreList(Struct):
    id: str
    created: int
    model: str
    data: list[Score]
    usage: PoolingUsage
    object: str = "list"


async def rerank(request: Request) -> Response:
    return await answer(request, await read_generation_body(request, RerankRequest))


async def answer(request: Request, body: RerankRequest) -> Response:
    call = shared.new_call(request, "rerank", body)
    check_count(body.documents, "documents")
    refuse_fields(body, _REFUSED)
    options = body.input_options()
    if body.max_tokens_per_doc is not None:
        truncate = TO_FIT if options.truncate is None else options.truncate
        options = replace(options, max_document_tokens=body.max_tokens_per_doc, truncate=truncate)
    pairs = [(body.query, _text(each, at, body.rank_fields)) for at, each in enumerate(body.documents)]
    wording = Wording("`documents[{}]` with the query")
    # Cohere's scores lie between 0 and 1, whatever activation the checkpoint names.
    scores = await tasks.score(call, pairs, options, wording, sigmoid=body.use_activation is not False)
    results = [RerankResult(*each) for each in shared.best_first(scores)[: body.top_n or None]]
    if body.return_documents is not False:
        for result in results:
            document = body.documents[result.index]
            result.document = {"text": document} if isinstance(document, str) else document
    reply = RerankResponse(f"rerank-{uuid.uuid4().hex}", call.model.names[0], results, PoolingUsage.of(call))
    return json_response(reply)


async def score(request: Request) -> Response:
    body = await read_generation_body(request, ScoreRequest)
    call = shared.new_call(request, tasks.scoring_task(service_of(request).llm), body)
    firsts, seconds = _side(body, "queries", "text_1", "data_1"), _side(body, "documents", "text_2", "data_2")
    pairs = tasks.paired(firsts, seconds, "the two lists of texts")
    sigmoid = False if body.use_activation is False else None
    scores = await tasks.score(call, pairs, body.input_options(), Wording("pair {}"), sigmoid)
    data = [Score(index, each.score) for index, each in enumerate(scores)]
    name, usage = call.model.names[0], PoolingUsage.of(call)
    return json_response(ScoreList(f"score-{uuid.uuid4().hex}", int(time.time()), name, data, usage))


def _text(document: str | dict[str, Any], index: int, fields: list[str] | None) -> str:
    if isinstance(document, str):
        return document
    texts = [document.get(name) for name in dict.fromkeys(fields or ["text"])]
    if not all(isinstance(each, str) for each in texts):
        raise ValidationError(
            f"`documents[{index}]` must be a text, or have a text in `text` or in each of `rank_fields`"
        )
    return "\n".join(map(str, texts))


def _side(body: ScoreRequest, *names: str) -> list[str]:
    if len(given := [name for name in names if getattr(body, name) is not None]) != 1:
        raise ValidationError(f"exactly one of `{'`, `'.join(names)}` is required")
    texts = getattr(body, given[0])
    check_count(texts := [texts] if isinstance(texts, str) else texts, given[0])
    return texts
