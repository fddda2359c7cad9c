"""Puts an OpenTelemetry span around each request. The engine's spans are its children."""

from contextvars import ContextVar

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tgi_server.config import tracing

# The W3C header of the span of the HTTP request that the running task serves.
current_traceparent: ContextVar[str | None] = ContextVar("traceparent", default=None)


def with_tracing(app: ASGIApp) -> ASGIApp:
    tracer = tracing.get_tracer("tgi_server.frontend")
    if tracer is None:
        return app
    from opentelemetry.trace import SpanKind, StatusCode

    async def traced(scope: Scope, receive: Receive, send: Send) -> None:
        # All work comes by POST. Probes, scrapes and preflights get no span.
        if scope.get("method") != "POST":
            return await app(scope, receive, send)
        headers = Headers(scope=scope)
        parent = tracing.context_of(headers.get("traceparent"), headers.get("tracestate"))
        span = tracer.start_span("POST", parent, SpanKind.SERVER, {"http.request.method": "POST"})

        async def send_and_record(message: Message) -> None:
            if message["type"] == "http.response.start":
                span.set_attribute("http.response.status_code", message["status"])
                if message["status"] >= 500:
                    span.set_status(StatusCode.ERROR)
            await send(message)

        token = current_traceparent.set(tracing.traceparent_of(span))
        try:
            await app(scope, receive, send_and_record)
        except Exception as error:
            # Only the type is recorded, as the message may quote the prompt.
            span.set_status(StatusCode.ERROR, type(error).__name__)
            raise
        finally:
            current_traceparent.reset(token)
            # The route's pattern, as the path is the client's own text.
            if route := getattr(scope.get("route"), "path", None):
                span.update_name(f"POST {route}")
                span.set_attribute("http.route", route)
            span.end()

    return traced
