"""The reply to each kind of failure, in the form that the route's clients read."""

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from tgi_server.entrypoints.http.access import UnauthorizedError
from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.errors import ErrorBody, describe
from tgi_server.entrypoints.http.openai.errors import error_response
from tgi_server.protocol.errors import RequestError

FAILURES = (RequestError, HTTPException, ClientDisconnect, Exception)

_CLIENT_CLOSED_REQUEST = 499
_INTERNAL_ERROR = ErrorBody("Internal error: the server's log has the cause", "internal")


def use_openai_errors(request: Request, wanted: bool) -> None:
    """The path does not tell: Vertex AI's routes start with /v1 too, and /invocations takes both forms."""
    request.state.openai_errors = wanted


async def on_failure(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    status, body = _describe(error)
    if getattr(request.state, "openai_errors", request.scope["path"].startswith("/v1/")):
        response = error_response(request, error, status, body)
    else:
        response = json_response(body, status)
    if isinstance(error, HTTPException):
        response.headers.update(error.headers or {})
    return response


def _describe(error: Exception) -> tuple[int, ErrorBody]:
    if isinstance(error, HTTPException):
        kind = "unauthorized" if isinstance(error, UnauthorizedError) else "route"
        return error.status_code, ErrorBody(error.detail, kind)
    return describe(error) if isinstance(error, RequestError) else (500, _INTERNAL_ERROR)
