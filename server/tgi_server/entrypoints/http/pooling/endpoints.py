"""The routes of pooling models, for the table of routes."""

from msgspec.structs import replace

from tgi_server.entrypoints.http.endpoint import GENERATING, Endpoint
from tgi_server.entrypoints.http.pooling import embeddings, rerank, tei

_TEXTS = ["The lighthouse was built in 1871.", "The ferry leaves at noon."]
_QUERY = "How old is the lighthouse?"

_RERANK = Endpoint(
    "POST",
    "/v1/rerank",
    rerank.rerank,
    "Cohere's form: sort documents by their relevance to a query",
    bodies=(rerank.RerankRequest,),
    examples={"Two documents": {"query": _QUERY, "documents": _TEXTS, "top_n": 1}},
    replies=(rerank.RerankResponse,),
    statuses=GENERATING,
    error_forms=("openai",),
)
_SCORE = replace(
    _RERANK,
    path="/score",
    handler=rerank.score,
    summary="vLLM's form: score pairs of texts",
    bodies=(rerank.ScoreRequest,),
    examples={"Two pairs": {"queries": _QUERY, "documents": _TEXTS}},
    replies=(rerank.ScoreList,),
)
_EMBED = Endpoint(
    "POST",
    "/embed",
    tei.embed,
    "Text Embeddings Inference's form: embed texts",
    bodies=(tei.EmbedRequest,),
    examples={"Two texts": {"inputs": _TEXTS}},
    replies=(list[list[float]],),
    statuses=GENERATING,
)
_RANK = Endpoint(
    "POST",
    "/rerank",
    tei.rerank,
    "Text Embeddings Inference's form, or Cohere's: sort texts by their relevance to a query",
    bodies=(tei.RankRequest, rerank.RerankRequest),
    examples={"Two texts": {"query": _QUERY, "texts": _TEXTS}},
    replies=(list[tei.Rank], rerank.RerankResponse),
    statuses=GENERATING,
)
ENDPOINTS = (
    Endpoint(
        "POST",
        "/v1/embeddings",
        embeddings.embeddings,
        "OpenAI's form: embed texts",
        bodies=(embeddings.EmbeddingRequest,),
        examples={"Two texts": {"input": _TEXTS}},
        replies=(embeddings.EmbeddingList,),
        statuses=GENERATING,
        error_forms=("openai",),
    ),
    _EMBED,
    _RANK,
    _RERANK,
    replace(_RERANK, path="/v2/rerank"),
    _SCORE,
    replace(_SCORE, path="/v1/score"),
)
