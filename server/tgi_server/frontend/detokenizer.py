"""Token ids to text, one at a time and at a constant cost."""

import codecs
from collections.abc import Sequence
from itertools import islice

from tgi_server.frontend.tokenizer import TextTokenizer

_MAX_INCOMPLETE_BYTES = 3


class Detokenizer:
    """The pieces join to the text that follows `context`. Special tokens add nothing."""

    def __init__(self, tokenizer: TextTokenizer, context: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer
        self._incomplete = b""
        self._at_start = True
        # A prompt given as ids may end inside a character, which the answer then completes.
        plain_ids = (token_id for token_id in reversed(context) if token_id not in tokenizer.special_tokens)
        for token_id in reversed(list(islice(plain_ids, _MAX_INCOMPLETE_BYTES))):
            self.push(token_id)

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._tokenizer.special_tokens:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._at_start and data:
            self._at_start = False
            data = self._tokenizer.opening_bytes(token_id)
        data = self._incomplete + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._incomplete = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the text ends inside a character."""
        data, self._incomplete = self._incomplete, b""
        return data.decode(errors="replace")
