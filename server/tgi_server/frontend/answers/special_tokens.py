"""Special tokens as llguidance sees them: a grammar matches them by id, and never by their text.

In *marked text*, each special token is one lone surrogate, its mark. No decoded text has such a character,
so a regular expression can tell a token from the same characters written as ordinary text.
"""

import re
from collections.abc import Collection

import msgspec
from msgspec import Struct

MARK = re.compile("[\ud800-\udfef]")  # the last surrogates are the placeholders of a pattern

_FIRST_MARK = 0xD800


class _AddedToken(Struct):
    id: int
    content: str
    special: bool


class _TokenizerJson(Struct):
    added_tokens: list[_AddedToken] = []


class SpecialTokens:
    """The added tokens that are flagged as special or have angle brackets, such as Qwen's `<tool_call>`."""

    def __init__(self, tokenizer_json: str, eos_ids: Collection[int]) -> None:
        self.added_tokens = msgspec.json.decode(tokenizer_json, type=_TokenizerJson).added_tokens
        self.text_by_id = {
            token.id: token.content
            for token in self.added_tokens
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.eos_ids = frozenset(eos_ids)
        self.mark_by_id: dict[int, str] = {}
        self.id_by_mark: dict[str, int] = {}
        self._hidden_ids = {token.id for token in self.added_tokens if token.special}
        self._id_by_text = {text: token_id for token_id, text in self.text_by_id.items()}
        longest_first = sorted(self._id_by_text, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def mark(self, text: str) -> str:
        """Returns marked text. A token gets its mark when it is first seen, which is only at start-up."""
        return self._pattern.sub(lambda match: self._mark_of(self._id_by_text[match[0]]), text)

    def unmark(self, marked: str) -> str:
        """Returns the text with its tokens written out."""
        return MARK.sub(lambda match: self.text_by_id[self.id_by_mark[match[0]]], marked)

    def visible(self, marked: str) -> str:
        """Returns the text as a user sees it, without the tokens that are flagged as special."""
        return MARK.sub(
            lambda match: "" if self.id_by_mark[match[0]] in self._hidden_ids else self.unmark(match[0]),
            marked,
        )

    def before_eos(self, marked: str) -> str:
        """Returns marked text up to its first end-of-sequence token."""
        ends = (match.start() for match in MARK.finditer(marked) if self.id_by_mark[match[0]] in self.eos_ids)
        return marked[: next(ends, None)]

    def _mark_of(self, token_id: int) -> str:
        mark = self.mark_by_id.setdefault(token_id, chr(_FIRST_MARK + len(self.mark_by_id)))
        self.id_by_mark[mark] = token_id
        return mark
