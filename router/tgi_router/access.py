"""Who may call: the API key, and the origins of web pages."""

import hashlib
import hmac
from collections.abc import Sequence

from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp

from tgi_router.headers import HEADER_NAMES


class UnauthorizedError(HTTPException):
    def __init__(self, problem: str) -> None:
        message = f"Unauthorized: the API key is {problem}; send the header `Authorization: Bearer <key>`"
        super().__init__(401, message, {"www-authenticate": "Bearer"})


class ApiKey:
    """Keeps only a digest, so that a comparison's time tells nothing, not even the key's length."""

    def __init__(self, key: str) -> None:
        self._digest = hashlib.sha256(key.encode()).digest()

    def check(self, request: Request) -> None:
        # Starlette reads a header as Latin-1, so this gives back the bytes that were sent.
        scheme, _, key = request.headers.get("authorization", "").encode("latin-1").partition(b" ")
        if scheme.lower() != b"bearer":
            raise UnauthorizedError("missing")
        if not hmac.compare_digest(hashlib.sha256(key.strip()).digest(), self._digest):
            raise UnauthorizedError("wrong")


def with_cors(app: ASGIApp, origins: Sequence[str]) -> ASGIApp:
    # Any header, as the clients for browsers add their own.
    return CORSMiddleware(
        app, origins or ("*",), ("GET", "POST"), allow_headers=("*",), expose_headers=HEADER_NAMES
    )
