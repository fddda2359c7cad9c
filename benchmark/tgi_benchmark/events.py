"""Reads the server-sent events of one streamed completion into a record of the request."""

from typing import Any

import msgspec

from tgi_benchmark.errors import one_line
from tgi_benchmark.results import Request, Workload


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Event(msgspec.Struct):
    choices: list[msgspec.Raw] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class CompletionReader:
    """An event can hold several tokens or none, so events give only times, and usage gives the counts."""

    def __init__(self) -> None:
        self._unfinished_line = b""
        self._first_token_seconds: float | None = None
        self._last_token_seconds: float | None = None
        self._usage: _Usage | None = None
        self._error: str | None = None

    def feed(self, data: bytes, seconds: float) -> None:
        """Takes bytes as the network cut them, with the time since the request was sent."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() not in (b"", b"[DONE]"):
                self._read_event(value, seconds)

    def fail(self, reason: str) -> None:
        """The first reason is kept: later ones tend to be its consequences."""
        self._error = self._error or one_line(reason)

    def finish(self, workload: Workload) -> Request:
        return Request(
            first_token_seconds=self._first_token_seconds,
            last_token_seconds=self._last_token_seconds,
            input_tokens=self._usage.prompt_tokens if self._usage else None,
            output_tokens=self._usage.completion_tokens if self._usage else None,
            error=self._error or self._departure_from(workload),
        )

    def _read_event(self, payload: bytes, seconds: float) -> None:
        try:
            event = _decode_event(payload)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            self.fail(f"malformed event: {error}")
            return
        if event.error:
            message = (
                event.error.get("message", event.error) if isinstance(event.error, dict) else event.error
            )
            self.fail(f"error event: {message}")
        if event.choices:
            if self._first_token_seconds is None:
                self._first_token_seconds = seconds
            self._last_token_seconds = seconds
        self._usage = event.usage or self._usage

    def _departure_from(self, workload: Workload) -> str | None:
        if self._first_token_seconds is None:
            return "the answer held no token events"
        if self._usage is None:
            return "the stream ended without usage"
        if self._usage.prompt_tokens != workload.input_tokens:
            return (
                f"the server counted {self._usage.prompt_tokens} prompt tokens, not {workload.input_tokens}; "
                "its tokenizer differs"
            )
        if self._usage.completion_tokens != workload.output_tokens:
            return f"{self._usage.completion_tokens} output tokens, not {workload.output_tokens}"
        return None
