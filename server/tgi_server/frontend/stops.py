"""Finds stop strings in streamed text."""

from collections.abc import Sequence


class StopMatcher:
    """Finds stop strings in streamed text, and holds back any text that may be the start of one.

    The match that ends first wins, so the result does not depend on how the text was split.
    """

    def __init__(self, stops: Sequence[str], *, includes_match: bool = False) -> None:
        self._includes_match = includes_match
        self._stops = stops
        self._held = ""
        self.matched = False

    def push(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string.

        With `includes_match`, the text that completes a match also includes the stop string.
        """
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            self.matched = True
            self._held = ""
            end, start = min(matches)
            return text[: end if self._includes_match else start]
        cut = min((_partial_match_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        """Returns the text that was held back."""
        held, self._held = self._held, ""
        return held


def _partial_match_start(text: str, stop: str) -> int:
    """Returns the start of the longest suffix of `text` that is a prefix of `stop`, or the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
