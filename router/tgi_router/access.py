"""Who may call: the API key, and the origins of web pages."""

import hashlib
import hmac
import re
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp

from tgi_protocol.errors import ConfigError
from tgi_router.headers import HEADER_NAMES

_ORIGIN = re.compile(r"\*|null|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+")
_DEFAULT_PORT = re.compile(r"^(http://.*):80$|^(https://.*):443$")


class UnauthorizedError(HTTPException):
    def __init__(self, problem: str) -> None:
        message = f"Unauthorized: the API key is {problem}; send the header `Authorization: Bearer <key>`"
        super().__init__(401, message, {"www-authenticate": "Bearer"})


class ApiKey:
    """Keeps only a digest, so that a comparison's time tells nothing, not even the key's length."""

    def __init__(self, key: str) -> None:
        if not key.strip() or not key.strip().isprintable():
            raise ConfigError("--api-key must be one line of text: give the key, or remove the setting.")
        self._digest = hashlib.sha256(key.strip().encode()).digest()

    def check(self, request: Request) -> None:
        # Starlette reads a header as Latin-1, so this gives back the bytes that were sent.
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("missing")
        if not hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest):
            raise UnauthorizedError("wrong")


def read_origins(texts: Sequence[str]) -> list[str]:
    """As browsers send them: in lower case, with no final slash and no default port."""
    origins = []
    for text in texts:
        origin = text.lower().removesuffix("/")
        if not _ORIGIN.fullmatch(origin):
            raise ConfigError(
                f"--cors-allow-origin cannot be {text!r}: expected a scheme and a host with no path or "
                "wildcard, as in https://app.example.com, or * alone."
            )
        origins.append(_DEFAULT_PORT.sub(r"\1\2", origin))
    return origins or ["*"]


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    # Any header, as the clients for browsers add their own.
    return CORSMiddleware(app, origins, ("GET", "POST"), allow_headers=("*",), expose_headers=HEADER_NAMES)
