"""A process's link to the trace collector. OpenTelemetry is imported only when there is one."""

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

_link: "tuple[Any, _Exporter] | None" = None


def require_extra() -> None:
    try:
        import opentelemetry.exporter.otlp.proto.grpc.trace_exporter
        import opentelemetry.sdk.trace  # noqa: F401
    except ImportError:
        raise missing_extra("--otlp-endpoint", "OpenTelemetry", "otel") from None


def configure_tracing(config: Config) -> None:
    """Spans go out in batches, from a thread of their own, and are dropped if the collector lags."""
    global _link
    if config.observability.otlp_endpoint is None:
        return
    require_extra()
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create(
        {"service.name": config.observability.otlp_service_name, "service.version": VERSION}
    )
    # Its own handler would hold up the exit for as long as a dead collector takes to time out.
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    exporter: Any = _Exporter(config)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    _link = provider, exporter


def get_tracer(name: str) -> "Tracer | None":
    """None if no traces are sent."""
    return None if _link is None else _link[0].get_tracer(name, VERSION)


def flush() -> None:
    """For a process that is about to end. It does not wait for a collector that is known to be down."""
    if _link is not None and not _link[1].is_failing:
        thread = threading.Thread(target=_link[0].force_flush, daemon=True)
        thread.start()
        thread.join(FLUSH_SECONDS)


def context_of(traceparent: str | None, tracestate: str | None = None) -> "Context":
    """A missing or malformed header starts a new trace."""
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers = {"traceparent": traceparent, "tracestate": tracestate}
    return TraceContextTextMapPropagator().extract({name: text for name, text in headers.items() if text})


def traceparent_of(span: "Span") -> str:
    context = span.get_span_context()
    return f"00-{context.trace_id:032x}-{context.span_id:016x}-{context.trace_flags:02x}"


class _Exporter:
    """OTLP over gRPC, with one line of log for an outage in place of one for each attempt."""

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
