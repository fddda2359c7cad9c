"""Incremental detokenization: turns generated token ids into text, at a constant cost for each token."""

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
