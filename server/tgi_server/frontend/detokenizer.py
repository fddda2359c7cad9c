"""Turns generated token ids into text, at a constant cost for each token, and finds stop strings in it."""

import codecs
from collections.abc import Sequence
from itertools import islice

from tgi_server.frontend.tokenizer import TextTokenizer

_MAX_INCOMPLETE_BYTES = 3


class Detokenizer:
    """Decodes the tokens that follow `context`, one at a time. Special tokens produce no text."""

    def __init__(self, tokenizer: TextTokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._incomplete = b""
        self._at_start = True
        # A prompt given as ids may end inside a character, which the answer then completes.
        plain_ids = (token_id for token_id in reversed(context) if token_id not in tokenizer.special_tokens)
        for token_id in reversed(list(islice(plain_ids, _MAX_INCOMPLETE_BYTES))):
            self.push(token_id)

    def push(self, token_id: int) -> str:
        """Returns the characters that this token completes."""
        if token_id in self._tokenizer.special_tokens:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._at_start and data:
            self._at_start = False
            data = self._tokenizer.first_token_bytes(token_id)
        data = self._incomplete + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        return text

    def flush(self) -> str:
        """Returns U+FFFD if the text ends inside a character, and otherwise an empty string."""
        data, self._incomplete = self._incomplete, b""
        return data.decode(errors="replace")


class StopMatcher:
    """Finds stop strings in streamed text, and holds back any text that may be the start of one.

    The match that ends first wins, so the result does not depend on how the text was split.
    """

    def __init__(self, stops: Sequence[str], *, includes_match: bool = False) -> None:
        self._includes_match = includes_match
        self._stops = stops
        self._held = ""
        self.matched: str | None = None  # the stop string that was found

    def push(self, piece: str) -> str:
        """Returns the text that is now known to come before any stop string.

        With `includes_match`, the text that completes a match also includes the stop string.
        """
        text = self._held + piece
        matches = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if matches:
            end, start = min(matches)
            self.matched, self._held = text[start:end], ""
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
