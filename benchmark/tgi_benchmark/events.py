"""Parses the server-sent events of one streamed response into a record of the request."""

from typing import Any

import msgspec

from tgi_benchmark.errors import one_line
from tgi_benchmark.results import Request, Workload


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int


class _Details(msgspec.Struct):
    generated_tokens: int
    input_length: int | None = None  # tgi-gaudi leaves it out


class _Delta(msgspec.Struct):
    content: str | None = None
    role: str | None = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    @property
    def is_role_only(self) -> bool:
        """Whether this only announces the chat role, which some servers do before computing a token."""
        return bool(self.delta and self.delta.role and not self.delta.content and not self.finish_reason)


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    token: msgspec.Raw = msgspec.Raw()  # `token` and `details` are from TGI's own API
    details: _Details | None = None
    error: Any = None


_decode_event = msgspec.json.Decoder(_Event).decode


class CompletionReader:
    """Collects the timings and token counts of one streamed response.

    An event can hold several tokens or none, so events supply only the times, and usage supplies the counts.
    """

    def __init__(self) -> None:
        self.texts: list[str] = []  # only filled for /v1/completions
        self._unfinished_line = b""
        self._first_token_seconds: float | None = None
        self._last_token_seconds: float | None = None
        self._longest_pause_seconds: float | None = None
        self._input_tokens: int | None = None
        self._output_tokens: int | None = None
        self._error: str | None = None

    def feed(self, data: bytes, seconds: float) -> None:
        """Consumes a chunk of bytes, cut anywhere, that arrived `seconds` after the request was sent."""
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            field, _, value = line.partition(b":")
            if field == b"data" and value.strip() not in (b"", b"[DONE]"):
                self._read_event(value, seconds)

    def fail(self, reason: str) -> None:
        """Marks the request as failed.

        Only the first reason is kept, as later ones tend to follow from it.
        """
        self._error = self._error or one_line(reason)

    def finish(self, workload: Workload, sent_seconds: float | None = None) -> Request:
        return Request(
            first_token_seconds=self._first_token_seconds,
            last_token_seconds=self._last_token_seconds,
            input_tokens=self._input_tokens,
            output_tokens=self._output_tokens,
            error=self._error or self._mismatch(workload),
            sent_seconds=sent_seconds,
            longest_pause_seconds=self._longest_pause_seconds,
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
        if len(event.token) or any(not choice.is_role_only for choice in event.choices or ()):
            self._record_token(seconds)
        self.texts += (choice.text for choice in event.choices or () if choice.text)
        if event.usage:
            self._input_tokens, self._output_tokens = event.usage.prompt_tokens, event.usage.completion_tokens
        elif event.details:
            self._input_tokens, self._output_tokens = (
                event.details.input_length,
                event.details.generated_tokens,
            )

    def _record_token(self, seconds: float) -> None:
        if self._last_token_seconds is None:
            self._first_token_seconds = seconds
        else:
            pause = seconds - self._last_token_seconds
            self._longest_pause_seconds = max(self._longest_pause_seconds or 0, pause)
        self._last_token_seconds = seconds

    def _mismatch(self, workload: Workload) -> str | None:
        """Returns how the response differs from what the workload asked for, or None."""
        if self._first_token_seconds is None:
            return "the response held no token events"
        if self._output_tokens is None:
            return "the stream ended without usage"
        # A chat's template adds tokens of its own.
        counts = {self._input_tokens, workload.input_tokens}
        if workload.api != "chat" and None not in counts and len(counts) > 1:
            return (
                f"the server counted {self._input_tokens} prompt tokens, not {workload.input_tokens}; "
                "its tokenizer differs"
            )
        is_short = self._output_tokens < workload.output_tokens
        if self._output_tokens > workload.output_tokens or (is_short and not workload.stop_at_eos):
            hint = "; if the server does not support ignore_eos, give --stop-at-eos" * is_short
            return f"{self._output_tokens} output tokens, not {workload.output_tokens}{hint}"
        return None
