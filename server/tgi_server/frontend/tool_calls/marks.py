"""Marks: the added tokens that llguidance matches by id, and never by their spelling."""

import re
from collections.abc import Collection

import msgspec
from msgspec import Struct

# Text in parts: a mark as its id, and a string for all that lies between two marks.
Phrase = tuple[str | int, ...]


class _AddedToken(Struct):
    id: int
    content: str
    special: bool


class _TokenizerJson(Struct):
    added_tokens: list[_AddedToken] = []


class Marks:
    def __init__(self, tokenizer_json: str, end_ids: Collection[int]) -> None:
        self.added_tokens = msgspec.json.decode(tokenizer_json, type=_TokenizerJson).added_tokens
        self.spellings = {
            token.id: token.content
            for token in self.added_tokens
            # Qwen's <tool_call> is not special, for one, but llguidance goes by the brackets too.
            if token.special or (token.content.startswith("<") and token.content.endswith(">"))
        }
        self.end_ids = frozenset(end_ids)
        self._ids = {spelling: token_id for token_id, spelling in self.spellings.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def split(self, text: str) -> Phrase:
        parts = self._pattern.split(text)
        return tuple(self._ids[part] if index % 2 else part for index, part in enumerate(parts) if part)

    def spell(self, phrase: Phrase) -> str:
        return "".join(part if isinstance(part, str) else self.spellings[part] for part in phrase)

    def before_end(self, text: str) -> str:
        """Up to the first token that ends an answer."""
        ends = (
            match.start() for match in self._pattern.finditer(text) if self._ids[match[0]] in self.end_ids
        )
        return text[: next(ends, None)]

    def common_length(self, text: str, other: str) -> int:
        """Of the start that two texts share. It never ends inside a mark."""
        pairs = zip(text, other, strict=False)
        length = next((index for index, (a, b) in enumerate(pairs) if a != b), min(len(text), len(other)))
        cut = (
            match.start() for match in self._pattern.finditer(text) if match.start() < length < match.end()
        )
        return next(cut, length)
