"""Anthropic's form of an error, and its statuses."""

from msgspec import Struct

from tgi_server.entrypoints.http.errors import ErrorBody
from tgi_server.protocol.errors import ContextLengthError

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


class AnthropicErrorDetail(Struct):
    type: str
    message: str


class AnthropicError(Struct):
    error: AnthropicErrorDetail
    type: str = "error"


def anthropic_error(error: Exception, status: int, body: ErrorBody) -> tuple[int, AnthropicError]:
    status = STATUSES.get(status, status)
    # Clients shorten the history when they see these words.
    message = f"prompt is too long: {error}" if isinstance(error, ContextLengthError) else body.error
    return status, AnthropicError(AnthropicErrorDetail(_TYPES.get(status, "invalid_request_error"), message))
