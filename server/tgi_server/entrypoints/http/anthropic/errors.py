"""Anthropic's form of an error, and its statuses."""

from msgspec import Struct

from tgi_server.entrypoints.http.errors import ErrorBody
from tgi_server.protocol.errors import ContextLengthError, ValidationError

# Where Anthropic's status differs from the one that the other routes give.
STATUSES = {415: 400, 422: 400, 424: 500}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class ThreadError(ValidationError):
    """The request asks the server to hold its conversation. The SDK's tool runner then sends all of it."""


class AnthropicErrorDetail(Struct, omit_defaults=True):
    type: str
    message: str
    details: dict[str, str] | None = None


class AnthropicError(Struct):
    error: AnthropicErrorDetail
    type: str = "error"


def anthropic_error(error: Exception, status: int, body: ErrorBody) -> tuple[int, AnthropicError]:
    status = STATUSES.get(status, status)
    # Clients shorten the history when they see these words.
    message = f"prompt is too long: {error}" if isinstance(error, ContextLengthError) else body.error
    details = {"error_code": "thread_unsupported_request"} if isinstance(error, ThreadError) else None
    kind = _TYPES.get(status, "invalid_request_error")
    return status, AnthropicError(AnthropicErrorDetail(kind, message, details))
