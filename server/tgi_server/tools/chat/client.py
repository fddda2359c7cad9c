"""Streams chat completions from a server that has OpenAI's API."""

import contextlib
import http.client
from collections.abc import Generator, Iterator, Sequence
from typing import Any
from urllib.parse import urlsplit

import msgspec

from tgi_server.config.logs import without_secrets
from tgi_server.protocol.errors import ConfigError

_CONNECT_SECONDS = 10
_MAX_ERROR_BYTES = 2**16
_QUOTED_CHARACTERS = 500


class ChatError(Exception):
    """A turn has failed. The message has the cause."""


class Delta(msgspec.Struct):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's later name for it


class Choice(msgspec.Struct):
    delta: Delta = msgspec.field(default_factory=Delta)
    finish_reason: str | None = None


class _ErrorDetail(msgspec.Struct):
    message: str


class _Chunk(msgspec.Struct):
    choices: list[Choice] = []
    error: _ErrorDetail | str | None = None

    @property
    def error_message(self) -> str | None:
        return self.error.message if isinstance(self.error, _ErrorDetail) else self.error


class ChatClient:
    """Sends each turn on a connection of its own, so that closing it cancels the answer."""

    def __init__(self, url: str, api_key: str | None, parameters: dict[str, Any]) -> None:
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
                raise ValueError
        except ValueError:
            raise ConfigError("--url cannot be used: expected a URL like http://127.0.0.1:3000.") from None
        if parts.username is not None or parts.query:
            raise ConfigError("--url cannot have a user, a password or a query: a key goes in --api-key.")
        base = parts.path.rstrip("/").removesuffix("/chat/completions").removesuffix("/v1")
        self.url = f"{parts.scheme}://{parts.netloc}{base}"
        self._parts = parts
        self._path = f"{base}/v1/chat/completions"
        self._api_key = api_key
        self._parameters = parameters

    def stream(self, messages: Sequence[dict[str, str]]) -> Generator[Choice, None, None]:
        """Yields the pieces of an answer. The last one has the finish reason."""
        with self._post({**self._parameters, "messages": messages, "stream": True}) as response:
            if response.status != 200:
                raise ChatError(self._describe_refusal(response))
            if "text/event-stream" not in response.getheader("content-type", ""):
                raise ChatError(f"{self.url} does not answer like a chat server: check --url.")
            for line in response:
                if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                    continue
                chunk = msgspec.json.decode(data, type=_Chunk)
                if chunk.error_message is not None:
                    raise ChatError(f"The answer failed: {self._quote(chunk.error_message)}")
                for choice in chunk.choices:
                    yield choice
                    if choice.finish_reason:
                        response.read()  # leaving before the stream's end would count as a disconnect
                        return
            raise ChatError(f"{self.url} closed the connection before the answer ended.")

    @contextlib.contextmanager
    def _post(self, body: dict[str, Any]) -> Iterator[http.client.HTTPResponse]:
        kind = http.client.HTTPSConnection if self._parts.scheme == "https" else http.client.HTTPConnection
        headers = {"content-type": "application/json"}
        if self._api_key:
            headers["authorization"] = f"Bearer {self._api_key}"
        try:
            with contextlib.closing(kind(self._parts.netloc, timeout=_CONNECT_SECONDS)) as connection:
                try:
                    connection.connect()
                except OSError as error:
                    raise ChatError(
                        f"Cannot connect to {self.url} ({error.strerror or error}): start a server with "
                        "text-generation-launcher, or give its address in --url."
                    ) from None
                connection.sock.settimeout(None)  # a request may wait long in the server's queue
                # A server that refuses a body unread may stop the upload, and its reply has the reason.
                with contextlib.suppress(BrokenPipeError, ConnectionResetError):
                    connection.request("POST", self._path, msgspec.json.encode(body), headers)
                with connection.getresponse() as response:
                    yield response
        except (OSError, http.client.HTTPException, ValueError) as error:
            raise ChatError(f"The connection to {self.url} failed: {self._quote(repr(error))}") from None

    def _describe_refusal(self, response: http.client.HTTPResponse) -> str:
        if response.status == 401:
            problem = "does not accept this API key" if self._api_key else "needs an API key"
            return f"{self.url} {problem}: give one in --api-key, or in the variable API_KEY."
        message = None
        with contextlib.suppress(ValueError):
            message = msgspec.json.decode(response.read(_MAX_ERROR_BYTES), type=_Chunk).error_message
        return f"{self.url} answered {response.status}: {self._quote(message or response.reason)}"

    def _quote(self, text: str) -> str:
        return " ".join(without_secrets(text, [self._api_key or ""]).split())[:_QUOTED_CHARACTERS]
