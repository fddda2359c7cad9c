"""A request inside the engine: the tokens known, against the tokens computed."""

import hashlib
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterator

from tgi_server.engine.guide import GrammarMatcher
from tgi_server.engine.step import PENDING, Chunk, History, ImagePart
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import Request, ScoredToken


class Sequence:
    needs_sharing = False  # of its blocks, even where the prefix cache is off

    def __init__(self, request: Request, block_size: int, guide: GrammarMatcher | None = None) -> None:
        self.request = request
        self.stops_at_eos = not request.ignore_eos or guide is not None
        # Its next step cannot be described until the host has seen the token before.
        self.needs_last_token = request.sampling.watermark or guide is not None
        self.awaits_mask = False
        self._guide = guide
        self.token_ids = [*request.prompt_ids, *request.generated_ids]
        self.pending = 0  # tokens that steps in flight are sampling
        self.scheduled = 0  # tokens in the cache, or on their way there
        self.steps_in_flight = 0
        self.last_turn = 0
        self.slot = -1
        self.blocks: list[int] = []
        self.published_blocks = 0
        self.finished = False
        self.prompt_scores: list[ScoredToken] = []
        self.has_output = False
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None
        self._block_size = block_size
        self._longest = len(request.prompt_ids) + request.max_new_tokens
        self._table: tuple[int, ...] = ()
        self._keys: list[bytes] = []
        self._needs_history = False
        self._next_to_score = self._first_unscored()

    @property
    def generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def outstanding(self) -> int:
        """Tokens that a step could take now. The last token of an answer is never fed back."""
        if self.awaits_mask:
            return 0
        known = len(self.token_ids) + self.pending
        return 0 if self.pending and known >= self._longest else known - self.scheduled

    def reusable_keys(self) -> Iterator[bytes]:
        """Keys of the blocks that a prefix hit may supply: those whose logits nobody needs."""
        scoring = self._next_to_score < len(self.request.prompt_ids)
        first_needed = (self._next_to_score if scoring else len(self.token_ids)) - 1
        return map(self.block_key, range(first_needed // self._block_size))

    def block_key(self, index: int) -> bytes:
        """Names a full block by all that its content depends on. A collision would mix up two users."""
        while len(self._keys) <= index:
            start = len(self._keys) * self._block_size
            self._keys.append(
                self.key_after(len(self._keys), self.token_ids[start : start + self._block_size])
            )
        return self._keys[index]

    def key_after(self, blocks: int, token_ids: list[int]) -> bytes:
        parent = self.block_key(blocks - 1) if blocks else _digest(self.request.cache_salt.encode())
        return _digest(parent + array("I", token_ids).tobytes())

    def start(self, slot: int, blocks: list[int], reused_blocks: int) -> None:
        self.slot = slot
        self.blocks, self._table = blocks, ()
        self.published_blocks = reused_blocks
        self.scheduled = reused_blocks * self._block_size
        self._needs_history = self.request.sampling.has_penalty
        if self.started_at is None:
            self.started_at = time.monotonic()

    def take_chunk(self, count: int) -> Chunk:
        request, prompt_length = self.request, len(self.request.prompt_ids)
        start, end = self.scheduled, self.scheduled + count
        samples = count == self.outstanding and request.max_new_tokens > 0
        history = None
        if self._needs_history:
            history = History(request.prompt_ids, tuple(self.token_ids[prompt_length:]))
        score_ids = request.prompt_ids[self._next_to_score : end + 1]
        chunk = Chunk(
            request_id=request.id,
            slot=self.slot,
            start=start,
            token_ids=(PENDING,) if self.pending else tuple(self.token_ids[start:end]),
            block_ids=self._table_of(ceil_div(end, self._block_size)),
            sampling=request.sampling if samples else None,
            top_n_tokens=request.top_n_tokens,
            score_ids=score_ids,
            score_start=self._next_to_score,
            history=history,
            adapter=request.adapter,
            allowed=self._guide.allowed if samples and self._guide else None,
            images=tuple(self.images_within(start, end)) if request.images else (),
        )
        self._needs_history = False
        self._next_to_score += len(score_ids)
        self.scheduled = end
        self.pending += samples
        self.steps_in_flight += 1
        return chunk

    def images_within(self, start: int, end: int) -> Iterator[ImagePart]:
        for image in self.request.images:
            first, last = bisect_left(image.places, start), bisect_left(image.places, end)
            if first < last:
                yield ImagePart(image.data, first, tuple(place - start for place in image.places[first:last]))

    def forget_flights(self) -> None:
        """Its steps in flight will bring nothing."""
        self.pending = self.steps_in_flight = 0
        self._next_to_score = self._first_unscored()

    def _first_unscored(self) -> int:
        """A position in the prompt. The very first token never gets a score."""
        wants_scores = self.request.score_prompt and not self.request.generated_ids
        return 1 + len(self.prompt_scores) if wants_scores else len(self.request.prompt_ids)

    def _table_of(self, count: int) -> tuple[int, ...]:
        """Steps share it until it gains a block, so that scheduling does not slow down with the length."""
        if len(self._table) != count:
            self._table = tuple(self.blocks[:count])
        return self._table

    def append(self, token_id: int) -> None:
        """Raises a RequestError if its guide cannot go on."""
        self.pending -= 1
        self.token_ids.append(token_id)
        if self._guide is not None:
            self._guide.advance(token_id)
            self.poll_guide()

    def poll_guide(self) -> None:
        self.awaits_mask = self._guide is not None and not self._guide.poll()


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=20).digest()
