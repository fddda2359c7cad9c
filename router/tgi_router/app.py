"""The table of routes, and the reply to each kind of failure."""

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from tgi_protocol.errors import RequestError
from tgi_router import status_routes
from tgi_router.bodies import json_response
from tgi_router.errors import ErrorBody, describe
from tgi_router.native import routes as native
from tgi_router.openai import chat, completions
from tgi_router.openai.errors import error_response
from tgi_router.service import Service

_CLIENT_CLOSED_REQUEST = 499
_INTERNAL_ERROR = ErrorBody("Internal error: the server's log has the cause", "internal")


def create_app(service: Service) -> Starlette:
    routes = [
        Route("/", native.generate_or_stream, methods=["POST"]),
        Route("/generate", native.generate, methods=["POST"]),
        Route("/generate_stream", native.generate_stream, methods=["POST"]),
        Route("/tokenize", native.tokenize, methods=["POST"]),
        Route("/v1/chat/completions", chat.chat_completions, methods=["POST"]),
        Route("/v1/completions", completions.completions, methods=["POST"]),
        *(Route(path, status_routes.ready) for path in ("/", "/health", "/ping", "/ready")),
        Route("/live", status_routes.live),
        Route("/info", status_routes.info),
        Route("/metrics", status_routes.metrics),
    ]
    handlers = dict.fromkeys((RequestError, HTTPException, ClientDisconnect, Exception), _on_error)
    app = Starlette(routes=routes, exception_handlers=handlers)
    app.state.service = service
    return app


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=_CLIENT_CLOSED_REQUEST)
    if isinstance(error, HTTPException):
        return json_response(ErrorBody(error.detail, "route"), error.status_code, error.headers)
    status, body = describe(error) if isinstance(error, RequestError) else (500, _INTERNAL_ERROR)
    if request.scope["path"].startswith("/v1/"):
        return error_response(request, status, body)
    return json_response(body, status)
