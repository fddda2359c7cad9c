"""The seam between the engine and whatever limits a request's next token."""

from typing import Protocol

from tgi_server.protocol.messages import Request


class GrammarMatcher(Protocol):
    allowed: bytes  # one bit for each token, lowest first

    def advance(self, token_id: int) -> None:
        """Raises a RequestError if the request cannot go on."""

    def poll(self) -> bool:
        """Says whether `allowed` has caught up with the last `advance`, and never waits for that."""


class GrammarCompiler(Protocol):
    def load(self) -> None:
        """Does ahead of time what the first `guide` would otherwise do."""

    def guide(self, request: Request) -> GrammarMatcher:
        """Slow, and safe to call from any thread."""
