"""The scheduler's state for one request."""

import hashlib
import time
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tgi_server.engine.kv_cache.manager import BlockTables
from tgi_server.engine.step import NO_LORA_SLOT, PLACEHOLDER, Chunk, History, ImageGrid, ImagePart
from tgi_server.engine.structured_output import GrammarMatcher
from tgi_server.engine.token_filter import TokenFilter
from tgi_server.planner.limits import ceil_div
from tgi_server.protocol.messages import Request, ScoredToken

# What a preempted request generates before it has to give up its turn again, so that it cannot starve.
_MIN_TOKENS_AFTER_PREEMPTION = 8


class Sequence:
    """A request inside the engine, which counts the tokens that it knows and those that are scheduled.

    Chunked prefill, a prefix hit, preemption and a request that resumes after a restart are all just a gap
    between those two counts. A gap of one token is a decode row.
    """

    # Without slots, CPython reads the attributes of an object that has 30 or more of them slowly.
    __slots__ = (
        "_block_hashes", "_block_size", "_filter", "_grids", "_length_to_reach", "_needs_history",
        "_next_to_score", "arrived_at", "awaits_mask", "block_tables", "cached_tokens", "has_output",
        "is_finished", "is_loading", "is_masked", "last_step", "lora_slot", "matcher", "max_length",
        "needs_last_token", "num_placeholders", "num_scheduled", "parent_id", "prompt_scores", "request",
        "slot", "started_at", "started_step", "steps_in_flight", "stops_at_eos", "token_ids",
    )  # fmt: skip

    block_tables: BlockTables  # set when the sequence is admitted

    def __init__(
        self, request: Request, block_size: int, matcher: GrammarMatcher | None, parent_id: int | None
    ) -> None:
        self.request = request
        self.matcher = matcher
        self._filter = TokenFilter(request.token_rules) if request.token_rules else None
        self.is_masked = matcher is not None or self._filter is not None
        self.parent_id = parent_id  # of the retained request whose blocks it forks
        self.stops_at_eos = not request.ignore_eos or matcher is not None
        # Sampling its next token needs the previous token on the host.
        self.needs_last_token = (
            request.sampling.watermark or matcher is not None or bool(self._filter and self._filter.lookback)
        )
        self.awaits_mask = False
        self.is_loading = False  # set by a KV connector
        self.token_ids = [*request.prompt_ids, *request.generated_ids]
        self.max_length = len(request.prompt_ids) + request.max_new_tokens
        self.num_placeholders = 0  # tokens that steps in flight are sampling
        self.num_scheduled = 0  # tokens that are in the cache, or in a step in flight
        self.steps_in_flight = 0
        self.last_step = 0  # the number of the last step that had a chunk of it
        self.started_step = 0  # the number of the last step before its latest admission
        self.slot = -1
        self.lora_slot = NO_LORA_SLOT
        self.is_finished = False
        self.prompt_scores: list[ScoredToken] = []
        self.cached_tokens = 0  # prompt tokens that came from the prefix cache and were never recomputed
        self.has_output = False
        self.arrived_at = time.monotonic()
        self.started_at: float | None = None
        self._grids = tuple(
            ImageGrid(image.places[0], len(image.places) // image.columns, image.columns)
            for image in request.images
            if image.columns
        )
        self._block_size = block_size
        self._block_hashes: list[bytes] = []
        self._needs_history = False
        self._length_to_reach = 0
        self._next_to_score = self._first_unscored()

    @property
    def num_generated(self) -> int:
        return len(self.token_ids) - len(self.request.prompt_ids)

    @property
    def num_unscheduled(self) -> int:
        """The number of tokens that a step could take now. An answer's last token is never fed back."""
        if self.awaits_mask or self.is_loading:
            return 0
        known = len(self.token_ids) + self.num_placeholders
        return 0 if self.num_placeholders and known >= self.max_length else known - self.num_scheduled

    @property
    def has_prefill(self) -> bool:
        """Whether its next chunk is a prompt's. A single token is a decode row, even at a prompt's end."""
        return not self.num_placeholders and self.num_unscheduled > 1

    @property
    def has_advanced(self) -> bool:
        """Whether it has generated enough since its last preemption, if any, to make up for that."""
        return len(self.token_ids) >= self._length_to_reach

    def prefix_hashes(self) -> Iterator[bytes]:
        """Yields the hashes of the blocks that a prefix hit may supply: those whose logits are not needed."""
        is_scoring = self._next_to_score < len(self.request.prompt_ids)
        first_needed = (self._next_to_score if is_scoring else len(self.token_ids)) - 1
        return map(self.block_hash, range(first_needed // self._block_size))

    def block_hash(self, index: int) -> bytes:
        """Hashes all that a full block's content depends on. A collision would mix up two users' text."""
        hashes, size = self._block_hashes, self._block_size
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else _digest(self.request.cache_salt.encode())
            token_ids = self.token_ids[len(hashes) * size : (len(hashes) + 1) * size]
            hashes.append(_digest(parent + array("I", token_ids).tobytes()))
        return hashes[index]

    def start(self, slot: int, lora_slot: int, block_tables: BlockTables, step: int) -> None:
        """Called when the sequence is admitted, and again after each preemption."""
        self.slot, self.lora_slot, self.block_tables = slot, lora_slot, block_tables
        self.num_scheduled = block_tables.num_computed_tokens
        self.started_step = step
        self.is_loading = False
        self._needs_history = self.request.sampling.has_penalty
        if self.started_at is None:
            self.started_at = time.monotonic()
        else:
            self._length_to_reach = len(self.token_ids) + _MIN_TOKENS_AFTER_PREEMPTION

    def schedule_chunk(self, count: int) -> Chunk:
        """Returns the next `count` tokens as a chunk, and counts them as scheduled."""
        request, start, end = self.request, self.num_scheduled, self.num_scheduled + count
        samples = end == len(self.token_ids) + self.num_placeholders and request.max_new_tokens > 0
        score_ids = request.prompt_ids[self._next_to_score : end + 1]
        # The rarer fields are set apart, as a call with more than 15 keywords is much slower.
        chunk = Chunk(
            request_id=request.id,
            slot=self.slot,
            start=start,
            token_ids=(PLACEHOLDER,) if self.num_placeholders else tuple(self.token_ids[start:end]),
            block_tables=self.block_tables.ids(ceil_div(end, self._block_size)),
            sampling=request.sampling if samples else None,
            top_n_tokens=request.top_n_tokens,
            score_ids=score_ids,
            score_start=self._next_to_score,
            history=self.history() if self._needs_history else None,
            lora_slot=self.lora_slot,
            token_mask=self.token_mask(end) if samples and self.is_masked else None,
        )
        if request.images:
            chunk = replace(chunk, images=tuple(self.images_within(start, end)), grids=self._grids)
        if state := self.block_tables.state:
            source, target = state.next_chunk(end)
            chunk = replace(chunk, state_source=source, state_target=target)
        self._needs_history = False
        self._next_to_score += len(score_ids)
        self.num_scheduled = end
        self.num_placeholders += samples
        self.steps_in_flight += 1
        return chunk

    def history(self) -> History:
        return History(self.request.prompt_ids, tuple(self.token_ids[len(self.request.prompt_ids) :]))

    def token_mask(
        self, position: int, draft_ids: Iterable[int] = (), matcher: GrammarMatcher | None = None
    ) -> bytes | None:
        """Returns the mask of the token at a position, which follows the known tokens and these drafts.

        `matcher` is a fork of the sequence's own that has consumed the drafts.
        """
        matcher = matcher or self.matcher
        grammar_mask = matcher.mask if matcher else None
        if self._filter is None:
            return grammar_mask
        prompt_length = len(self.request.prompt_ids)
        last_ids = self.token_ids[max(prompt_length, len(self.token_ids) - self._filter.lookback) :]
        return self._filter.mask(position - prompt_length, (*last_ids, *draft_ids), grammar_mask)

    def accept_draft(self, chunk: Chunk) -> bool:
        """Counts a draft token as scheduled if it is the token that was really sampled at its position."""
        # After a rejected draft the sequence is shorter than its later drafts, so they are rejected too.
        if self.is_finished or tuple(self.token_ids[chunk.start :]) != chunk.token_ids:
            return False
        if self.awaits_mask:  # the grammar is busy, though the device has counted the token for the penalties
            self._needs_history = self.request.sampling.has_penalty
            return False
        self.num_scheduled += 1
        self.num_placeholders += 1
        return True

    def append(self, token_id: int) -> None:
        """Adds a sampled token. Raises a RequestError if the grammar cannot continue after it."""
        self.num_placeholders -= 1
        self.token_ids.append(token_id)
        if self.matcher is not None:
            self.matcher.advance(token_id)
            self.poll_mask()

    def poll_mask(self) -> None:
        self.awaits_mask = self.matcher is not None and not self.matcher.poll()

    def images_within(self, start: int, end: int) -> Iterator[ImagePart]:
        for image in self.request.images:
            first, last = bisect_left(image.places, start), bisect_left(image.places, end)
            if first < last:
                offsets = tuple(place - start for place in image.places[first:last])
                yield ImagePart(image.data, first, offsets, self.request.tenant)

    def before_split_image(self, count: int) -> int:
        """Shortens the next chunk, if it would end inside an image, so that it ends before that image."""
        end = self.num_scheduled + count
        starts = (
            image.places[0] for image in self.request.images if image.places[0] < end <= image.places[-1]
        )
        return max(next(starts, end) - self.num_scheduled, 0)

    def discard_steps_in_flight(self) -> None:
        """Forgets the steps in flight, whose results were lost."""
        self.num_placeholders = self.steps_in_flight = 0
        self._next_to_score = self._first_unscored()

    def _first_unscored(self) -> int:
        """Returns the position of the next prompt token to score. The very first token has no score."""
        wants_scores = self.request.score_prompt and not self.request.generated_ids
        return 1 + len(self.prompt_scores) if wants_scores else len(self.request.prompt_ids)


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=20).digest()
