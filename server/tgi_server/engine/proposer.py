"""Proposers of draft tokens for speculative decoding.

A draft token runs as one more row of a decode step. That row is what the next step's row would be if the
draft were right, with the same position and so the same randomness. Its result is used only if the draft
was right, so the answer is that of plain decoding.
"""

from typing import Protocol
from weakref import WeakKeyDictionary

from tgi_server.engine.sequence import Sequence

_NGRAM_LENGTHS = (4, 3, 2)


class Proposer(Protocol):
    def propose(self, sequence: Sequence, count: int) -> list[int]:
        """Returns at most `count` tokens that may follow the sequence's known tokens."""


class NgramProposer:
    """Prompt lookup: proposes what followed the previous occurrence of the sequence's last tokens."""

    def __init__(self) -> None:
        self._indexes: WeakKeyDictionary[Sequence, NgramIndex] = WeakKeyDictionary()

    def propose(self, sequence: Sequence, count: int) -> list[int]:
        return self._indexes.setdefault(sequence, NgramIndex()).continuation(sequence.token_ids, count)


class NgramIndex:
    """Indexes a text as it grows, so that a lookup costs the same however long the text is."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}  # where each n-gram last ended
        self._num_indexed = 0

    def continuation(self, token_ids: list[int], count: int) -> list[int]:
        for end in range(self._num_indexed, len(token_ids)):
            for length in _NGRAM_LENGTHS:
                if length <= end:
                    self._ends[tuple(token_ids[end - length : end])] = end
        self._num_indexed = len(token_ids)
        for length in _NGRAM_LENGTHS:
            if start := self._ends.get(tuple(token_ids[-length:])):
                return [token_ids[start + index % (len(token_ids) - start)] for index in range(count)]
        return []
