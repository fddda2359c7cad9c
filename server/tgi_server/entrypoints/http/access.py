"""Access control: API keys, the rule for local clients on a server without one, and CORS."""

import base64
import contextlib
import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp

from tgi_server.config.config import Config
from tgi_server.entrypoints.http.api_keys import ApiKeys
from tgi_server.entrypoints.http.responses import HEADER_NAMES

# A proxy on this host connects from loopback on behalf of any client. These headers give it away.
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")


class UnauthorizedError(HTTPException):
    def __init__(self, problem: str, challenge: str = "Bearer") -> None:
        message = f"Unauthorized: the API key is {problem}; send the header `Authorization: Bearer <key>`"
        super().__init__(401, message, {"www-authenticate": challenge})


def require_key(request: Request, keys: ApiKeys) -> None:
    """Takes a bearer token or Anthropic's `x-api-key`, and notes the key's name for `tenant_of`."""
    if (name := key_name(request, keys)) is None:
        raise UnauthorizedError("wrong" if _presented_keys(request) else "missing")
    request.state.tenant = name


def key_name(request: Request, keys: ApiKeys) -> str | None:
    """Returns the name of the request's key, or None if it has no valid one."""
    # Either may be the right one: a client can add the other from its environment.
    return next(filter(None, map(keys.name_of, _presented_keys(request))), None)


def _presented_keys(request: Request) -> list[bytes]:
    scheme, token = _credentials(request)
    presented = [token] if scheme == b"bearer" else []
    return presented + [key.encode("latin-1") for key in request.headers.getlist("x-api-key")[:1]]


def require_key_for_page(request: Request, keys: ApiKeys) -> None:
    """Also takes the key as a password, as a browser cannot open a page with a bearer token.

    No other route takes that: the browser goes on sending it, whichever site makes the call.
    """
    scheme, key = _credentials(request)
    if scheme == b"basic":
        with contextlib.suppress(ValueError):
            key = base64.b64decode(key).partition(b":")[2]
    if scheme not in (b"basic", b"bearer") or (name := keys.name_of(key)) is None:
        raise UnauthorizedError("wrong" if key else "missing", 'Basic realm="The API key is the password"')
    request.state.tenant = name


def tenant_of(request: Request) -> str:
    """Returns the name of the request's API key. Only a route that is not open may ask."""
    return request.state.tenant


def _credentials(request: Request) -> tuple[bytes, bytes]:
    # Starlette reads a header as Latin-1, so this gives back the bytes that were sent.
    scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
    return scheme.lower(), key.strip()


def require_local_client(request: Request, config: Config) -> None:
    """Guards the routes that manage files, jobs and adapters on a server that has no API key."""
    if request.client is None or not _is_loopback(request.client.host):
        cause = "is not from a loopback address"
    elif any(name.startswith(_PROXY_HEADERS) for name in request.headers):
        cause = "came through a proxy"
    elif not _names_this_host(request.headers.get("host", "localhost"), config.server.hostname):
        cause = "has a Host header other than localhost"
    elif _is_from_foreign_page(request, config.server.cors_allow_origin):
        cause = "is from a web page of another origin"
    else:
        return
    raise HTTPException(
        403,
        "Without an API key, only local clients may manage files, jobs and adapters, and this request "
        f"{cause}: start the server with --api-key KEY, and send the header `Authorization: Bearer KEY`",
    )


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    # A socket that listens on `::` reports an IPv4 client as ::ffff:127.0.0.1.
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _names_this_host(host_header: str, hostname: str) -> bool:
    """Guards against DNS rebinding, by which a foreign page reaches loopback and only Host shows it."""
    try:
        name = urlsplit(f"//{host_header}").hostname or ""
    except ValueError:
        return False
    return name in ("localhost", "localhost.", "0.0.0.0", "::", hostname) or _is_loopback(name)


def _is_from_foreign_page(request: Request, allowed_origins: Sequence[str]) -> bool:
    if (origin := request.headers.get("origin")) is None:
        # A browser sends no Origin when a page embeds a URL as a script or an image.
        return request.headers.get("sec-fetch-site", "none") not in ("none", "same-origin")
    # Any site can send `null`, from a sandboxed frame.
    return origin == "null" or origin not in (f"http://{request.headers.get('host')}", *allowed_origins)


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    # Any header is allowed, as the clients for browsers add their own.
    exposed = (*HEADER_NAMES, "retry-after")
    return CORSMiddleware(
        app, origins or ("*",), ("GET", "POST", "DELETE"), allow_headers=("*",), expose_headers=exposed
    )
