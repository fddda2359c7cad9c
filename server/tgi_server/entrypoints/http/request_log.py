"""Gives each request an id and one line in the log, however it ends. The line has no text of the request."""

import logging
import re
import time
import uuid

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tgi_server.config.logs import hide_secrets, with_fields
from tgi_server.frontend.usage import Usage

logger = logging.getLogger(__name__)

ID_HEADER = "x-request-id"
DISCONNECTED = "disconnected"
CLIENT_CLOSED_REQUEST = 499

_SCOPE_KEY = "tgi.request_record"
_RAW_ID_HEADER = ID_HEADER.encode()
_MAX_CHARACTERS = 256
_VALID_ID = re.compile(rb"[ -~]{1,%d}" % _MAX_CHARACTERS)
# Scripts take `Connected` anywhere in the log to mean ready. Its C could also come from an escape, as in %3C.
_READY_WORD = re.compile(r"(?<![a-z])onnected")
# These are the server's failures, also where the status does not show it, as in a stream.
_SERVER_ERRORS = ("generation", "internal", "timeout")


class RequestRecord:
    """Collects a request's line. The error is only its kind, as its message may quote the request."""

    def __init__(self, scope: Scope) -> None:
        given = next((value for name, value in scope["headers"] if name == _RAW_ID_HEADER), b"").strip()
        self.id = given.decode() if _VALID_ID.fullmatch(given) else uuid.uuid4().hex
        self.status: int | None = None
        self.error: str | None = None
        self.is_probe = False
        self.usage = Usage()
        self._arrived_at = time.perf_counter()

    def fail(self, kind: str) -> None:
        """Notes why the request failed. The first cause is the true one."""
        self.error = self.error or kind

    def log(self, scope: Scope) -> None:
        usage, status = self.usage, self.status or CLIENT_CLOSED_REQUEST
        level = logging.WARNING if self.error in _SERVER_ERRORS else logging.INFO
        if self.is_probe or (scope.get("method") == "OPTIONS" and status == 200):
            level = logging.DEBUG
        if not logger.isEnabledFor(level):
            return
        first_token = usage.first_token_at and usage.first_token_at - self._arrived_at
        fields = {
            "request_id": _from_client(self.id),
            "method": scope.get("method"),
            "route": getattr(scope.get("route"), "path", None) or _from_client(scope.get("path", "")) or None,
            "key": scope.get("state", {}).get("tenant"),
            "model": usage.model and _from_client(usage.model),  # a client may have named the adapter
            "status": status,
            "error": self.error,
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.cached_tokens,
            "generated_tokens": usage.generated_tokens,
            "finish_reason": ",".join(sorted(usage.finish_reasons)) or None,
            "queue_ms": _milliseconds(usage.queued_seconds),
            "first_token_ms": _milliseconds(first_token),
            "total_ms": _milliseconds(time.perf_counter() - self._arrived_at),
        }
        logger.log(level, "Request", extra=with_fields(fields))


def record_of(scope: Scope) -> RequestRecord:
    if (record := scope.get(_SCOPE_KEY)) is None:
        record = scope[_SCOPE_KEY] = RequestRecord(scope)
    return record


def with_request_log(app: ASGIApp) -> ASGIApp:
    """Wraps an application. A stream's tokens do not pass through this, as they go by `DIRECT_SEND`."""

    async def logged(scope: Scope, receive: Receive, send: Send) -> None:
        record = record_of(scope)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = record.status or message["status"]
                message["headers"] = [*message.get("headers", ()), (_RAW_ID_HEADER, record.id.encode())]
            await send(message)

        try:
            await app(scope, receive, send_with_id)
        except BaseException:
            record.status = record.status or 500
            record.fail("internal")
            raise
        finally:
            record.log(scope)

    return logged


def disable_request_log() -> None:
    logger.disabled = True


def _from_client(text: str) -> str:
    # Cutting it first could leave part of a key.
    return _READY_WORD.sub("%6Fnnected", hide_secrets(text)[:_MAX_CHARACTERS])


def _milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(1000 * seconds, 1)
