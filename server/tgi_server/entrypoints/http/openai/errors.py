"""Errors on /v1. openai reports only `error.message`; the other clients choose a class by `error_type`."""

import re

from starlette.requests import Request
from starlette.responses import Response

from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.errors import ErrorBody
from tgi_server.entrypoints.http.event_stream import EVENT_STREAM, event
from tgi_server.entrypoints.http.openai.schema import (
    ChatRequest,
    CompletionRequest,
    ErrorDetail,
    ErrorEnvelope,
)
from tgi_server.frontend.request_fields import NEUTRAL_VALUES
from tgi_server.protocol.errors import ContextLengthError

# A refusal names its field in backticks. The body's parser gives a path, such as `$.messages[0].role`.
_FIELDS = "|".join({*ChatRequest.__struct_fields__, *CompletionRequest.__struct_fields__, *NEUTRAL_VALUES})
_PATH = re.compile(r"at `\$\.([^`]+)`$")
_FIELD = re.compile(rf"`((?:{_FIELDS})(?:[.\[][^`]*)?)`")
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_envelope(status: int, body: ErrorBody, code: str | None = None) -> ErrorEnvelope:
    named = _PATH.search(body.error) or _FIELD.search(body.error)
    code = code or _CODES.get(status)
    detail = ErrorDetail(body.error, body.error_type, named[1] if named else None, code, status)
    return ErrorEnvelope(detail, body.error_type)


def use_older_errors(request: Request, *, as_event: bool) -> None:
    """For the text-generation client. Its chat stream never looks at the status and skips all but events,
    so it would take a plain refusal for an empty answer."""
    request.state.older_errors = "event" if as_event else "json"


def error_response(request: Request, error: Exception, status: int, body: ErrorBody) -> Response:
    older_form = getattr(request.state, "older_errors", None)
    if older_form == "event":
        return Response(event(body), status, media_type=EVENT_STREAM)
    if isinstance(error, ContextLengthError) and not older_form:
        # Frameworks shorten the history when they see this status with this code, or with these words.
        body = ErrorBody(f"This model's maximum context length is exceeded: {error}", body.error_type)
        return json_response(error_envelope(400, body, "context_length_exceeded"), 400)
    return json_response(body if older_form else error_envelope(status, body), status)
