"""Errors on /v1. openai reports only `error.message`; the other clients choose a class by `error_type`."""

from starlette.requests import Request
from starlette.responses import Response

from tgi_router.bodies import json_response
from tgi_router.errors import ErrorBody
from tgi_router.event_stream import EVENT_STREAM, event
from tgi_router.openai.schema import ErrorDetail, ErrorEnvelope


def error_envelope(status: int, body: ErrorBody) -> ErrorEnvelope:
    return ErrorEnvelope(ErrorDetail(body.error, body.error_type, status), body.error_type)


def use_older_errors(request: Request, *, as_event: bool) -> None:
    """For the text-generation client. Its chat stream never looks at the status and skips all but events,
    so it would take a plain refusal for an empty answer."""
    request.state.older_errors = "event" if as_event else "json"


def error_response(request: Request, status: int, body: ErrorBody) -> Response:
    older_form = getattr(request.state, "older_errors", None)
    if older_form == "event":
        return Response(event(body), status, media_type=EVENT_STREAM)
    return json_response(body if older_form else error_envelope(status, body), status)
