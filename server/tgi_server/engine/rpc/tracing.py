"""The engine's trace spans, which are made from its commands and updates on the RPC threads."""

import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tgi_server.config import tracing
from tgi_server.protocol.messages import Command, Output, Request, Update

if TYPE_CHECKING:
    from opentelemetry.trace import Span, Tracer


@dataclass
class _Progress:
    span: "Span"
    arrived_ns: int
    first_step_ns: int | None = None
    first_output_ns: int | None = None
    tokens: int = 0


class RequestSpans:
    """Gives each request of a stream a `generate` span, with `queue`, `prefill` and `decode` under it."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._live: dict[int, _Progress] = {}
        self._lock = threading.Lock()

    def watch_commands(self, commands: Iterator[Command]) -> Iterator[Command]:
        try:
            for command in commands:
                with self._lock:
                    for request in command.submit:
                        self._start(request)
                    for request_id in command.cancel:
                        self._end(request_id, "cancelled")
                yield command
        finally:
            with self._lock:
                for request_id in list(self._live):
                    self._end(request_id, "cancelled")

    def watch_updates(self, updates: Iterator[Update]) -> Iterator[Update]:
        for update in updates:
            with self._lock:
                for output in update.outputs:
                    self._note(output)
            yield update

    def _start(self, request: Request) -> None:
        if request.traceparent is None:
            return
        now = time.time_ns()
        attributes = {
            "gen_ai.usage.input_tokens": len(request.prompt_ids),
            "gen_ai.request.max_tokens": request.max_new_tokens,
        }
        parent = tracing.context_of(request.traceparent)
        span = self._tracer.start_span("generate", parent, attributes=attributes, start_time=now)
        if span.is_recording():
            self._live[request.id] = _Progress(span, now)

    def _note(self, output: Output) -> None:
        if (progress := self._live.get(output.request_id)) is None:
            return
        if output.error is not None:
            self._end(output.request_id, "error")
            return
        if progress.first_output_ns is None:
            now = progress.first_output_ns = time.time_ns()
            progress.first_step_ns = min(progress.arrived_ns + int(output.queued_seconds * 1e9), now)
        progress.tokens += output.token is not None
        if output.finish_reason is not None:
            self._end(output.request_id, output.finish_reason)

    def _end(self, request_id: int, reason: str) -> None:
        from opentelemetry.trace import StatusCode, set_span_in_context

        if (progress := self._live.pop(request_id, None)) is None:
            return
        span, now = progress.span, time.time_ns()
        if progress.first_output_ns is not None:
            for name, start, end in (
                ("queue", progress.arrived_ns, progress.first_step_ns),
                ("prefill", progress.first_step_ns, progress.first_output_ns),
                ("decode", progress.first_output_ns, now),
            ):
                self._tracer.start_span(name, set_span_in_context(span), start_time=start).end(end)
        span.set_attributes({"gen_ai.usage.output_tokens": progress.tokens, "tgi.finish_reason": reason})
        if reason == "error":
            span.set_status(StatusCode.ERROR)
        span.end(now)
