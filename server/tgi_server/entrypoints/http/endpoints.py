"""The table of routes. The server and its OpenAPI document are both made from it."""

import re

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.entrypoints.http import adapter_routes, model_routes, status_routes
from tgi_server.entrypoints.http.anthropic import routes as anthropic
from tgi_server.entrypoints.http.docs import examples
from tgi_server.entrypoints.http.endpoint import GENERATING, Endpoint
from tgi_server.entrypoints.http.fine_tuning import routes as fine_tuning
from tgi_server.entrypoints.http.fine_tuning.schema import Deleted
from tgi_server.entrypoints.http.hosting import kserve, sagemaker, vertex
from tgi_server.entrypoints.http.openai import chat, completions
from tgi_server.entrypoints.http.openai import schema as openai
from tgi_server.entrypoints.http.openai.responses import routes as responses
from tgi_server.entrypoints.http.pooling import endpoints as pooling
from tgi_server.entrypoints.http.pooling.tei import or_main_task
from tgi_server.entrypoints.http.tgi import routes as native
from tgi_server.entrypoints.http.tgi import schema as tgi
from tgi_server.protocol.errors import ConfigError

_UNREADY = (503,)
_KSERVE_MODEL = "/v2/models/{model_name:path}/versions/{model_version}"
_PLAIN_PATH = re.compile(r"/[^{}?#%\s]*")

_ROOT = Endpoint(
    "POST",
    "/",
    or_main_task(native.generate_or_stream),
    "Generate a list of one answer, or a stream. With a pooling model as --model-id, /embed or /rerank",
    bodies=(tgi.GenerateOrStreamRequest,),
    examples=examples.GENERATE,
    replies=(list[tgi.GenerateResponse],),
    events=(tgi.StreamResponse,),
    statuses=GENERATING,
)
_CHAT = Endpoint(
    "POST",
    "/v1/chat/completions",
    chat.chat_completions,
    "Answer a chat",
    bodies=(openai.ChatRequest,),
    examples=examples.CHAT,
    replies=(openai.Envelope[openai.ChatChoice],),
    events=(openai.Envelope[openai.ChatDeltaChoice],),
    statuses=GENERATING,
    error_forms=("openai", "tgi"),  # the second for the text-generation client
)
_COMPLETIONS = Endpoint(
    "POST",
    "/v1/completions",
    completions.completions,
    "Continue or score prompts",
    bodies=(openai.CompletionRequest,),
    examples=examples.COMPLETION,
    replies=(openai.Envelope[openai.CompletionChoice],),
    events=(openai.Envelope[openai.CompletionChoice],),
    statuses=GENERATING,
    error_forms=("openai",),
)
_VERTEX = Endpoint(
    "POST",
    "/vertex",
    vertex.predict,
    "Vertex AI: one text for each instance",
    bodies=(vertex.VertexRequest,),
    examples=examples.VERTEX,
    replies=(vertex.VertexResponse,),
    statuses=GENERATING,
)
_HEALTH = Endpoint("GET", "/health", status_routes.ready, "Readiness", statuses=_UNREADY, is_open=True)
_LIVE = replace(_HEALTH, path="/live", handler=status_routes.live, summary="Liveness")

_TGI = (
    Endpoint(
        "POST",
        "/generate",
        native.generate,
        "Generate one answer",
        bodies=(tgi.GenerateRequest,),
        examples=examples.GENERATE,
        replies=(tgi.GenerateResponse,),
        statuses=GENERATING,
    ),
    Endpoint(
        "POST",
        "/generate_stream",
        native.generate_stream,
        "Generate one event a token",
        bodies=(tgi.GenerateRequest,),
        examples=examples.GENERATE,
        events=(tgi.StreamResponse,),
        statuses=GENERATING,
    ),
    _ROOT,
    Endpoint(
        "POST",
        "/tokenize",
        native.tokenize,
        "Split a text into tokens",
        bodies=(tgi.GenerateRequest,),
        examples=examples.TOKENIZE,
        replies=(list[tgi.SimpleToken],),
        statuses=(429, 503),
    ),
    Endpoint(
        "POST",
        "/chat_tokenize",
        model_routes.chat_tokenize,
        "Show the prompt that a chat becomes",
        bodies=(openai.ChatRequest,),
        examples=examples.CHAT,
        replies=(model_routes.ChatTokenizeResponse,),
        statuses=(429, 503),
    ),
    Endpoint(
        "GET",
        "/info",
        status_routes.info,
        "The model and the limits",
        replies=(status_routes.Info,),
        statuses=_UNREADY,
    ),
)
_OPENAI = (
    _CHAT,
    _COMPLETIONS,
    *responses.ENDPOINTS,
    Endpoint(
        "GET",
        "/v1/models",
        model_routes.models,
        "List the model and its adapters",
        replies=(model_routes.ModelList,),
        statuses=_UNREADY,
        error_forms=("openai",),
    ),
    Endpoint(
        "GET",
        "/v1/models/{model:path}",
        model_routes.model,
        "Describe the model",
        replies=(model_routes.ModelInfo,),
        statuses=_UNREADY,
        error_forms=("openai",),
    ),
)
_ADAPTERS = tuple(
    Endpoint(
        "POST",
        f"/v1/{verb}_lora_adapter",
        handler,
        summary,
        bodies=(body,),
        replies=(model_routes.ModelInfo,),
        statuses=(403, 404, 503),
        is_management=True,
        error_forms=("openai",),
    )
    for verb, handler, body, summary in (
        ("load", adapter_routes.load, adapter_routes.LoadRequest, "Load or replace an adapter"),
        ("unload", adapter_routes.unload, adapter_routes.UnloadRequest, "Unload an adapter"),
    )
)
_DELETE_MODEL = Endpoint(
    "DELETE",
    "/v1/models/{model:path}",
    adapter_routes.delete_model,
    "Delete a fine-tuned adapter",
    replies=(Deleted,),
    statuses=(403, 503, 507),
    is_management=True,
    error_forms=("openai",),
)
_HOSTING = (
    Endpoint(
        "POST",
        "/invocations",
        or_main_task(sagemaker.invocations),
        "SageMaker: `/`, chat or completions, by the body's `inputs`, `messages` or `prompt`",
        bodies=_ROOT.bodies + _CHAT.bodies + _COMPLETIONS.bodies,
        examples=examples.GENERATE | examples.CHAT | examples.COMPLETION,
        replies=_ROOT.replies + _CHAT.replies + _COMPLETIONS.replies,
        events=_ROOT.events + _CHAT.events + _COMPLETIONS.events,
        statuses=GENERATING,
        error_forms=("tgi", "openai"),
    ),
    _VERTEX,
    Endpoint(
        "POST",
        f"{_KSERVE_MODEL}/infer",
        kserve.infer,
        "KServe: one output for each input",
        bodies=(kserve.InferenceRequest,),
        examples=examples.KSERVE,
        replies=(kserve.InferenceResponse,),
        statuses=GENERATING,
    ),
    Endpoint("GET", _KSERVE_MODEL, kserve.model_metadata, "KServe: the model", replies=(kserve.Metadata,)),
    Endpoint("GET", "/v2", kserve.server_metadata, "KServe: the server", replies=(kserve.Metadata,)),
)
_MONITORING = (
    *(replace(_HEALTH, path=path) for path in ("/health", "/ready", "/ping", "/")),
    _LIVE,
    Endpoint("GET", "/metrics", status_routes.metrics, "Prometheus metrics", replies=(str,), is_open=True),
    *(
        replace(_HEALTH, path=path, handler=kserve.ready, replies=(kserve.Readiness,))
        for path in ("/v2/health/ready", f"{_KSERVE_MODEL}/ready")
    ),
    replace(_LIVE, path="/v2/health/live", handler=kserve.live, replies=(kserve.Liveness,)),
)


def endpoints(config: Config) -> dict[str, tuple[Endpoint, ...]]:
    """Returns the routes, by the title of their group in the OpenAPI document."""
    return {
        "TGI": _TGI,
        "OpenAI": _OPENAI,
        "Anthropic": anthropic.ENDPOINTS,
        "Embeddings and reranking": pooling.ENDPOINTS,
        "Adapters": (*_ADAPTERS, _DELETE_MODEL, *fine_tuning.ENDPOINTS),
        "Hosting": _HOSTING + _alias(_VERTEX, "AIP_PREDICT_ROUTE", config.server.aip_predict_route),
        "Monitoring": _MONITORING + _alias(_HEALTH, "AIP_HEALTH_ROUTE", config.server.aip_health_route),
    }


def _alias(endpoint: Endpoint, variable: str, path: str | None) -> tuple[Endpoint, ...]:
    if not path:
        return ()
    if not _PLAIN_PATH.fullmatch(path):
        raise ConfigError(f"{variable} cannot be {path!r}: expected a plain path, as in /predict.")
    # Vertex AI also sets the variable when a deployment names a route that exists, such as /generate.
    others = _TGI + _OPENAI + anthropic.ENDPOINTS + pooling.ENDPOINTS + _ADAPTERS + _HOSTING + _MONITORING
    taken = {(other.method, other.path) for other in others}
    return () if (endpoint.method, path) in taken else (replace(endpoint, path=path),)
