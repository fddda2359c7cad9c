"""Exports a process's traces to --otlp-endpoint. OpenTelemetry is imported only if that is set."""

import logging
import threading
from typing import TYPE_CHECKING, Any

from tgi_server.config.config import Config
from tgi_server.protocol.errors import missing_extra
from tgi_server.utils.version import VERSION

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import Span, Tracer

logger = logging.getLogger(__name__)

FLUSH_SECONDS = 1.0

_pipeline: "tuple[Any, _Exporter] | None" = None  # the tracer provider and its exporter


def require_extra() -> None:
    try:
        import opentelemetry.exporter.otlp.proto.grpc.trace_exporter
        import opentelemetry.sdk.trace  # noqa: F401
    except ImportError:
        raise missing_extra("--otlp-endpoint", "OpenTelemetry", "otel") from None


def configure_tracing(config: Config) -> None:
    """Starts a thread that exports spans in batches. Spans are dropped if the collector falls behind."""
    global _pipeline
    if config.observability.otlp_endpoint is None:
        return
    require_extra()
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create(
        {"service.name": config.observability.otlp_service_name, "service.version": VERSION}
    )
    # The provider's exit handler would delay the exit until a dead collector timed out.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter: Any = _Exporter(config)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _pipeline = provider, exporter


def get_tracer(name: str) -> "Tracer | None":
    """Returns a tracer, or None if tracing is off."""
    return None if _pipeline is None else _pipeline[0].get_tracer(name, VERSION)


def flush() -> None:
    """Exports the pending spans before the process exits, unless the collector is known to be down."""
    if _pipeline is not None and not _pipeline[1].is_failing:
        thread = threading.Thread(target=_pipeline[0].force_flush, daemon=True)
        thread.start()
        thread.join(FLUSH_SECONDS)


def context_of(traceparent: str | None, tracestate: str | None = None) -> "Context":
    """Returns the context in W3C trace headers. A missing or malformed header starts a new trace."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers = {"traceparent": traceparent, "tracestate": tracestate}
    return TraceContextTextMapPropagator().extract({name: text for name, text in headers.items() if text})


def traceparent_of(span: "Span") -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


class _Exporter:
    """An OTLP gRPC exporter that logs an outage once, instead of at each attempt."""

    def __init__(self, config: Config) -> None:
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter

        if not logger.isEnabledFor(logging.DEBUG):
            logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
        self.is_failing = False
        self._endpoint = config.observability.otlp_endpoint
        self._exporter = OTLPSpanExporter(endpoint=config.observability.otlp_endpoint)

    def export(self, spans: Any) -> Any:
        result = self._exporter.export(spans)
        was_failing, self.is_failing = self.is_failing, result.name != "SUCCESS"
        if self.is_failing and not was_failing:
            logger.warning("%s takes no spans, so they are dropped: check --otlp-endpoint.", self._endpoint)
        elif was_failing and not self.is_failing:
            logger.info("%s takes spans again.", self._endpoint)
        return result

    def shutdown(self) -> None:
        self._exporter.shutdown()
