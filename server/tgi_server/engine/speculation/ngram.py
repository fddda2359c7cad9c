"""Prompt lookup, which needs no model."""

from collections import defaultdict

from tgi_server.engine.sequence import Sequence
from tgi_server.engine.speculation.proposer import Draft

_NGRAM_LENGTHS = (4, 3, 2)


class NgramProposer:
    """Proposes what followed the previous occurrence of a sequence's last tokens."""

    is_catching_up = False

    def __init__(self) -> None:
        self._indexes: defaultdict[Sequence, NgramIndex] = defaultdict(NgramIndex)

    def propose(self, drafts: list[Draft]) -> None:
        for draft in drafts:
            for token_id in self._indexes[draft.sequence].continuation(draft.sequence.token_ids, draft.room):
                draft.add(token_id)

    def release(self, sequence: Sequence) -> None:
        self._indexes.pop(sequence, None)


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
