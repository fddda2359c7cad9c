"""Declares a route, with all that is needed to serve it, to guard it and to document it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Literal

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

Handler = Callable[[Request], Awaitable[Response]]
ErrorForm = Literal["tgi", "openai", "anthropic"]

GENERATING = (404, 424, 429, 503, 504)  # the `statuses` of a route that generates


class Endpoint(Struct, frozen=True):
    """One route. Where types are listed, a value fits at least one of them."""

    method: Literal["GET", "POST", "DELETE"]
    path: str
    handler: Handler
    summary: str
    bodies: tuple[Any, ...] = ()
    examples: Mapping[str, Any] = {}  # bodies, by title
    replies: tuple[Any, ...] = ()  # `str` is plain text
    events: tuple[Any, ...] = ()
    statuses: tuple[int, ...] = ()  # of failures, other than those of any body or key
    error_forms: tuple[ErrorForm, ...] = ("tgi",)  # the first holds until the body is read
    is_open: bool = False  # needs no key: for probes and metrics alone
    is_management: bool = False  # reads or changes files, jobs or adapters; without a key it is local only
