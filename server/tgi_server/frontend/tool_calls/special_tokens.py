"""Special tokens as llguidance sees them: a grammar matches them by id, and never by their text."""

import re
from collections.abc import Collection

import msgspec
from msgspec import Struct

# A text in parts: each special token is its id, and the text between two of them is a string.
Phrase = tuple[str | int, ...]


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
        self._id_by_text = {text: token_id for token_id, text in self.text_by_id.items()}
        longest_first = sorted(self._id_by_text, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> Phrase:
        parts = self._pattern.split(text)
        return tuple(
            self._id_by_text[part] if index % 2 else part for index, part in enumerate(parts) if part
        )

    def join(self, phrase: Phrase) -> str:
        return "".join(part if isinstance(part, str) else self.text_by_id[part] for part in phrase)

    def before_eos(self, text: str) -> str:
        """Returns the text before its first end-of-sequence token."""
        ends = (
            match.start()
            for match in self._pattern.finditer(text)
            if self._id_by_text[match[0]] in self.eos_ids
        )
        return text[: next(ends, None)]

    def common_prefix_length(self, text: str, other: str) -> int:
        """Returns the length of the texts' common prefix, which never ends inside a special token."""
        pairs = zip(text, other, strict=False)
        length = next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(text), len(other)))
        cut = (
            match.start() for match in self._pattern.finditer(text) if match.start() < length < match.end()
        )
        return next(cut, length)
