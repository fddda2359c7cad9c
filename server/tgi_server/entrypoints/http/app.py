"""Builds the HTTP application from the table of routes, behind the API key and CORS."""

import asyncio
import functools
from collections.abc import Callable

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tgi_server.entrypoints.http import status_routes
from tgi_server.entrypoints.http.access import (
    require_key,
    require_key_for_page,
    require_local_client,
    with_cors,
)
from tgi_server.entrypoints.http.api_keys import ApiKeys
from tgi_server.entrypoints.http.bodies import json_response
from tgi_server.entrypoints.http.docs import openapi, page
from tgi_server.entrypoints.http.endpoint import Endpoint, Handler
from tgi_server.entrypoints.http.endpoints import endpoints
from tgi_server.entrypoints.http.error_responses import FAILURES, on_failure, use_error_form
from tgi_server.entrypoints.http.hosting import kserve
from tgi_server.entrypoints.http.request_log import record_of, with_request_log
from tgi_server.entrypoints.http.responses import DIRECT_SEND
from tgi_server.entrypoints.http.service import Service
from tgi_server.protocol.messages import DEFAULT_TENANT

_SERVED_WHILE_DRAINING = (status_routes.live, status_routes.metrics, kserve.live)

_Guard = Callable[[Request], None]


class _App(Starlette):
    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[DIRECT_SEND] = send
        with self.state.service.track_request():
            await super().__call__(scope, receive, send)

    def build_middleware_stack(self) -> ASGIApp:
        """Wraps the whole stack, since Starlette answers a crash outside all middleware."""
        origins = self.state.service.config.server.cors_allow_origin
        return with_request_log(with_cors(super().build_middleware_stack(), origins))


def create_app(service: Service) -> Starlette:
    config = service.config
    keys = service.keys if config.server.has_keys else None
    groups = endpoints(config)
    document = functools.cache(lambda: openapi.document(groups, config))

    async def send_document(request: Request) -> Response:
        return json_response(document())

    def guard_of(endpoint: Endpoint) -> _Guard | None:
        if keys is not None:
            return None if endpoint.is_open else functools.partial(require_key, keys=keys)
        if endpoint.is_management:
            return functools.partial(require_local_client, config=config)
        return None

    routes = [_route(each, guard_of(each), service) for group in groups.values() for each in group]
    pages = {"/api-doc/openapi.json": send_document, "/docs": page.page, "/docs/{name}": page.asset}
    routes += [_page(path, handler, keys) for path, handler in pages.items()]
    # Exact paths first: Vertex AI's health route can lie under /v1/models/.
    routes.sort(key=lambda route: bool(route.param_convertors))
    app = _App(routes=routes, exception_handlers=dict.fromkeys(FAILURES, on_failure))
    app.state.service = service
    return app


def _route(endpoint: Endpoint, guard: _Guard | None, service: Service) -> Route:
    async def handle(request: Request) -> Response:
        use_error_form(request, endpoint.error_forms[0])
        record_of(request.scope).is_probe = endpoint.is_open
        if not service.config.server.has_keys:
            request.state.tenant = DEFAULT_TENANT
        if guard is not None:
            guard(request)
        if endpoint.handler not in _SERVED_WHILE_DRAINING:
            service.check_not_draining()
        try:
            return await endpoint.handler(request)
        except asyncio.CancelledError:
            service.llm.check_running()  # uvicorn cancels what outlasts the drain, and would answer 500
            raise

    return Route(endpoint.path, handle, methods=[endpoint.method])


def _page(path: str, handler: Handler, keys: ApiKeys | None) -> Route:
    async def handle(request: Request) -> Response:
        if keys is not None:
            require_key_for_page(request, keys)
        return await handler(request)

    return Route(path, handle)
