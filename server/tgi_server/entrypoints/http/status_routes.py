"""Serves the health probes, /info and /metrics. None of them waits for the engine."""

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import key_name
from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.service import service_of
from tgi_server.frontend.metrics import CONTENT_TYPE
from tgi_server.frontend.pooling.model import PoolingModel
from tgi_server.utils.version import VERSION

_PIPELINE_TAGS = {"embed": "feature-extraction", "rerank": "text-ranking", "answer": "question-answering"}


class PoolingModelInfo(Struct):
    model_id: str
    model_sha: str | None
    max_input_tokens: int
    dimensions: int | None  # of an embedding
    prompts: dict[str, str]


class Info(Struct, kw_only=True):
    """The fields of TGI 2.3 and 3.3, and those of tgi-gaudi that still have a meaning."""

    model_id: str
    model_sha: str | None
    model_pipeline_tag: str
    model_dtype: str
    model_device_type: str
    execution: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_input_tokens: int
    max_input_length: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int
    max_batch_size: int
    validation_workers: int
    max_client_batch_size: int
    pooling_models: dict[str, PoolingModelInfo]  # by task
    router: str = "tgi-hpu"
    version: str = VERSION
    sha: str | None = None
    docker_label: str | None = None


async def live(request: Request) -> Response:
    service_of(request).check_live()
    return Response()


async def ready(request: Request) -> Response:
    service_of(request).ready_model()
    return Response()


async def info(request: Request) -> Response:
    service = service_of(request)
    config, engine = service.config, service.ready_model().info
    models = service.llm.replicas.pooling_models
    tags = (_PIPELINE_TAGS[task] for task, model in models.items() if model.is_main)
    body = Info(
        model_pipeline_tag=next(tags, "text-generation"),
        pooling_models={task: _describe(model) for task, model in models.items()},
        model_id=engine.model_id,
        model_sha=engine.model_sha,
        model_dtype=engine.dtype,
        model_device_type=engine.device,
        execution=engine.execution,
        max_concurrent_requests=config.server.max_concurrent_requests,
        max_best_of=config.server.max_best_of,
        max_stop_sequences=config.server.max_stop_sequences,
        max_top_n_tokens=config.sampling.max_top_n_tokens,
        max_input_tokens=engine.max_input_tokens,
        max_input_length=engine.max_input_tokens,
        max_total_tokens=engine.max_total_tokens,
        max_batch_prefill_tokens=engine.max_batch_prefill_tokens,
        max_batch_total_tokens=engine.max_batch_total_tokens,
        max_batch_size=engine.max_batch_size,
        validation_workers=config.server.validation_workers,
        max_client_batch_size=config.server.max_client_batch_size,
    )
    return json_response(body)


def _describe(model: PoolingModel) -> PoolingModelInfo:
    info = model.info
    dimensions = (info.default_dimensions or info.dimensions) if model.task == "embed" else None
    return PoolingModelInfo(info.model_id, info.model_sha, info.max_tokens, dimensions, info.prompts)


async def metrics(request: Request) -> Response:
    """Serves the metrics on the clients' port, where a named tenant's usage needs that tenant's key."""
    service = service_of(request)
    tenants = list(service.keys.tenants.values())
    if service.config.server.api_keys_file is not None:
        name = key_name(request, service.keys)
        tenants = [tenant for tenant in tenants if tenant.name == name]
    return Response(service.metrics.render(tenants), media_type=CONTENT_TYPE)


async def all_metrics(request: Request) -> Response:
    """Serves the metrics on --prometheus-port, with every tenant's usage."""
    service = service_of(request)
    return Response(service.metrics.render(list(service.keys.tenants.values())), media_type=CONTENT_TYPE)
