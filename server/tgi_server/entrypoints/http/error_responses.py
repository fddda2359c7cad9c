"""Turns each failure into a reply, in the form that the route's clients read.

On /v1, the openai client reports only `error.message`, and the others choose a class by `error_type`.
"""

import re

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import UnauthorizedError
from tgi_server.entrypoints.http.anthropic.errors import anthropic_error
from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.endpoint import ErrorForm
from tgi_server.entrypoints.http.errors import ErrorBody, PreviousResponseError, describe
from tgi_server.entrypoints.http.openai.responses.schema import ResponsesRequest
from tgi_server.entrypoints.http.openai.schema import (
    ChatRequest,
    CompletionRequest,
    ErrorDetail,
    ErrorEnvelope,
)
from tgi_server.entrypoints.http.request_log import CLIENT_CLOSED_REQUEST, DISCONNECTED, record_of
from tgi_server.entrypoints.http.responses import EVENT_STREAM, event
from tgi_server.frontend.request_fields import NEUTRAL_VALUES
from tgi_server.protocol.errors import ContextLengthError, OverloadedError, RequestError

FAILURES = (RequestError, HTTPException, ClientDisconnect, Exception)

_INTERNAL_ERROR = ErrorBody("Internal error: the server's log has the cause", "internal")

# A refusal names its field in backticks. The body's parser gives a path, such as `$.messages[0].role`.
_BODIES = (ChatRequest, CompletionRequest, ResponsesRequest)
_FIELDS = "|".join({*NEUTRAL_VALUES, *(name for body in _BODIES for name in body.__struct_fields__)})
_PATH = re.compile(r"at `\$\.([^`]+)`$")
_FIELD = re.compile(rf"`((?:{_FIELDS})(?:[.\[][^`]*)?)`")
_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_envelope(status: int, body: ErrorBody, code: str | None = None) -> ErrorEnvelope:
    named = _PATH.search(body.error) or _FIELD.search(body.error)
    code = code or _CODES.get(status)
    detail = ErrorDetail(body.error, body.error_type, named[1] if named else None, code, status)
    return ErrorEnvelope(detail, body.error_type)


def use_error_form(request: Request, form: ErrorForm) -> None:
    """Sets the form of a request's errors. The path does not tell: Vertex AI's also start with /v1."""
    request.state.error_form = form


def use_text_generation_errors(request: Request, *, as_event: bool) -> None:
    """Sets the form that the text-generation client reads.

    Its chat stream ignores the status and all but events, so it would take a refusal for an empty answer.
    """
    request.state.text_generation_errors = "event" if as_event else "json"


def _openai_response(request: Request, error: Exception, status: int, body: ErrorBody) -> Response:
    client_form = getattr(request.state, "text_generation_errors", None)
    if client_form == "event":
        return Response(event(body), status, media_type=EVENT_STREAM)
    if isinstance(error, ContextLengthError) and not client_form:
        # Frameworks shorten the history when they see this status with this code, or with these words.
        body = ErrorBody(f"This model's maximum context length is exceeded: {error}", body.error_type)
        return json_response(error_envelope(400, body, "context_length_exceeded"), 400)
    code = "previous_response_not_found" if isinstance(error, PreviousResponseError) else None
    return json_response(body if client_form else error_envelope(status, body, code), status)


async def on_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        record_of(request.scope).fail(DISCONNECTED)
        return Response(status_code=CLIENT_CLOSED_REQUEST)
    status, body = _describe(error)
    record_of(request.scope).fail(body.error_type)
    form = getattr(request.state, "error_form", None) or _form_of_path(request.scope["path"])
    if form == "openai":
        response = _openai_response(request, error, status, body)
    elif form == "anthropic":
        status, envelope = anthropic_error(error, status, body)
        response = json_response(envelope, status)
    else:
        response = json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    elif isinstance(error, OverloadedError):
        response.headers["retry-after"] = str(error.retry_after)
    return response


def _form_of_path(path: str) -> ErrorForm:
    """Chooses the form for a request that matches no route."""
    if path.startswith("/v1/messages"):
        return "anthropic"
    return "openai" if path.startswith("/v1/") else "tgi"


def _describe(error: Exception) -> tuple[int, ErrorBody]:
    if isinstance(error, HTTPException):
        kind = "unauthorized" if isinstance(error, UnauthorizedError) else "route"
        return error.status_code, ErrorBody(error.detail, kind)
    return describe(error) if isinstance(error, RequestError) else (500, _INTERNAL_ERROR)
