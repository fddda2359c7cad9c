"""Builds the OpenAPI document from the table of routes and the types that they read and write."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from tgi_server.config.config import Config
from tgi_server.entrypoints.http.anthropic import errors as anthropic
from tgi_server.entrypoints.http.bodies import JSON, MAX_DEPTH
from tgi_server.entrypoints.http.endpoint import Endpoint
from tgi_server.entrypoints.http.errors import ErrorBody
from tgi_server.entrypoints.http.hosting.vertex import GenerateInstance
from tgi_server.entrypoints.http.openai.schema import ErrorEnvelope
from tgi_server.entrypoints.http.responses import EVENT_STREAM
from tgi_server.utils.version import VERSION

Json = dict[str, Any]

_PARAMETER = re.compile(r"\{(\w+)(?::path)?\}")
_ERROR_TYPES = {"tgi": ErrorBody, "openai": ErrorEnvelope, "anthropic": anthropic.AnthropicError}
_BODY_STATUSES = (400, 413, 415, 422)
_MEANINGS = {
    400: f"The body is not JSON, or nests more than {MAX_DEPTH} levels; on /v1, also too many tokens "
    "or an unknown previous response; on /v1/messages, any invalid request",
    401: "The API key is missing or wrong",
    403: "This is turned off or not allowed, or there is no API key and the client is not local",
    404: "No such model, response, file or job",
    413: "The body is over the payload limit",
    415: "The body is not declared as JSON",
    422: "A value is missing, malformed or over a limit",
    424: "The engine could not finish the request",
    429: "Too many requests are in progress, or the key is over its limits; see Retry-After",
    500: "The engine could not finish the request",
    503: "The server is starting, is draining, or its engine has stalled or is restarting",
    504: "The request ran past its deadline",
    507: "The disk is full, or cannot be written",
}


def document(groups: Mapping[str, Sequence[Endpoint]], config: Config) -> Json:
    schemas = _Schemas(endpoint for group in groups.values() for endpoint in group)
    paths: dict[str, Json] = {}
    for title, group in groups.items():
        for endpoint in group:
            operation = {"tags": [title]} | _operation(endpoint, schemas, config)
            paths.setdefault(_PARAMETER.sub(r"{\1}", endpoint.path), {})[endpoint.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "tgi-hpu",
            "version": VERSION,
            "description": "A language model behind the APIs of TGI, OpenAI and Anthropic. See `/info`.",
        },
        "tags": [{"name": title} for title in groups],
        "paths": paths,
        "components": {
            "schemas": schemas.components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer", "description": "An API key"}},
        },
    }


class _Schemas:
    """The JSON schemas of all types. They are made in one call, so that no two get the same name."""

    def __init__(self, endpoints: Iterable[Endpoint]) -> None:
        # VertexRequest refers to the first by name alone.
        types = [GenerateInstance, *_ERROR_TYPES.values()]
        for endpoint in endpoints:
            types += endpoint.bodies + endpoint.replies + endpoint.events
        schemas, self.components = msgspec.json.schema_components(
            types, ref_template="#/components/schemas/{name}"
        )
        self._by_type = dict(zip(types, schemas, strict=True))

    def any_of(self, types: Sequence[Any]) -> Json:
        schemas = [self._by_type[kind] for kind in types]
        return {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}


def _operation(endpoint: Endpoint, schemas: _Schemas, config: Config) -> Json:
    operation: Json = {"summary": endpoint.summary}
    statuses = set(endpoint.statuses)
    if names := _PARAMETER.findall(endpoint.path):
        statuses.add(404)
        operation["parameters"] = [_parameter(name, config) for name in names]
    if endpoint.bodies:
        statuses.update(_BODY_STATUSES)
        examples = {title: {"value": body} for title, body in endpoint.examples.items()}
        content = {JSON: schemas.any_of(endpoint.bodies) | {"examples": examples}}
        operation["requestBody"] = {"required": True, "content": content}
    if not endpoint.is_open:
        statuses.update((401, 503))
        operation["security"] = [{"key": []}] if config.server.has_keys else [{}, {"key": []}]
    if endpoint.error_forms == ("anthropic",):
        statuses = {anthropic.STATUSES.get(status, status) for status in statuses}
    errors = [_ERROR_TYPES[form] for form in endpoint.error_forms]
    failures = {
        str(status): {"description": _MEANINGS[status], "content": {JSON: schemas.any_of(errors)}}
        for status in sorted(statuses)
    }
    return operation | {"responses": {"200": _success(endpoint, schemas, errors)} | failures}


def _parameter(name: str, config: Config) -> Json:
    example = "1" if name == "model_version" else config.model_names[0]
    return {"name": name, "in": "path", "required": True, "schema": {"type": "string"}, "example": example}


def _success(endpoint: Endpoint, schemas: _Schemas, errors: Sequence[Any]) -> Json:
    description, content = "Success", {}
    if endpoint.replies:
        content["text/plain" if endpoint.replies == (str,) else JSON] = schemas.any_of(endpoint.replies)
    if endpoint.events:
        description += (
            ". A stream's schema is that of each event's `data`; chats and completions end with `[DONE]`"
        )
        content[EVENT_STREAM] = schemas.any_of([*endpoint.events, *errors])
    return {"description": description, "content": content}
