"""The interface of whatever proposes draft tokens."""

from typing import Protocol

from tgi_server.engine.sequence import Sequence
from tgi_server.engine.structured_output import GrammarMatcher


class Draft:
    """The tokens that are proposed to follow a sequence's known ones, in one step."""

    def __init__(self, sequence: Sequence, room: int, mask: bytes | None, eos_ids: frozenset[int]) -> None:
        self.sequence = sequence
        self.room = room  # how many more tokens it takes
        self.token_ids: list[int] = []
        self.masks = [mask]  # of the first token, and of the one after each draft token
        self._eos_ids = eos_ids if sequence.stops_at_eos else frozenset()
        self._matcher: GrammarMatcher | None = None

    def add(self, token_id: int) -> None:
        """Adds a token, or ends the draft if no answer could continue after that token."""
        if not self.room or token_id in self._eos_ids or not self._follows_grammar(token_id):
            self.room = 0
            return
        self.room -= 1
        self.token_ids.append(token_id)
        position = len(self.sequence.token_ids) + len(self.token_ids)
        self.masks.append(self.sequence.token_mask(position, self.token_ids, self._matcher))

    def _follows_grammar(self, token_id: int) -> bool:
        if self.sequence.matcher is None:
            return True
        self._matcher = self._matcher or self.sequence.matcher.fork()
        return self._matcher.try_advance(token_id)


class Proposer(Protocol):
    is_catching_up: bool  # its last call also read earlier tokens, and so took longer than usual

    def propose(self, drafts: list[Draft]) -> None:
        """Adds tokens to each draft, as far as it has room."""

    def release(self, sequence: Sequence) -> None:
        """Frees what it holds for a sequence that has ended or has been preempted."""
