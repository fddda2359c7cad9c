"""Text that arrives in pieces, for parsers that are generators and yield when they need more of it."""

from collections.abc import Callable, Generator
from typing import TypeVar

from tgi_server.frontend.answers.patterns import Match, Regex, compiled

ResultT = TypeVar("ResultT")
Reading = Generator[None, None, ResultT]
Emit = Callable[[str], None]

_SPACE = compiled(r"\s*(?=\S)")


class TextStream:
    """Holds the text that has not been read. A match is the same however the text was split."""

    def __init__(self, text: str = "") -> None:
        self.text = text

    def match(self, pattern: Regex) -> Reading[Match | None]:
        """Reads the pattern if it comes next. Its matches must not grow with further text."""
        while (match := pattern.match(self.text, partial=True)) and match.partial:
            yield
        if match:
            self.text = self.text[match.end() :]
        return match

    def skip_space(self) -> Reading[None]:
        yield from self.match(_SPACE)

    def read_until(self, pattern: Regex, emit: Emit | None = None) -> Reading[Match]:
        """Reads up to the end of the pattern's first match, and emits the text before it as it is settled."""
        while True:
            match = pattern.search(self.text, partial=True)
            start = match.start() if match else len(self.text)
            if emit is not None and start:
                emit(self.text[:start])
            if match and not match.partial:
                self.text = self.text[match.end() :]
                return match
            self.text = self.text[start:]
            yield
