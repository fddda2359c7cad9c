"""Chooses each step's work, and records its results."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain

from tgi_server.engine.guide import GrammarMatcher
from tgi_server.engine.image_pacing import ImagePacing
from tgi_server.engine.kv_cache.block_pool import BlockPool
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.step import Chunk, ChunkResult, Step
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import FinishReason, Output, Request


class Scheduler:
    """First come, first served. Prefill and decode take turns, so that neither stalls the other."""

    def __init__(
        self, plan: Plan, shapes: BucketManager, eos_ids: frozenset[int], prefix_caching: bool
    ) -> None:
        self.pool = BlockPool(plan.limits.pool_blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # the oldest first
        self.prefix_hit_tokens = 0
        self.preemptions = 0
        self.draft_tokens = self.accepted_draft_tokens = 0
        # Of one step. They are lowered after a step has failed.
        self.most_requests = plan.limits.max_batch_size
        self.most_prefill_tokens = plan.buckets.prefill[-1].tokens
        self.make_sequence: Callable[[Request, int, GrammarMatcher | None], Sequence] = Sequence
        # Readies what a request needs besides blocks, or says that it must wait.
        self.prepare: Callable[[Request], bool] = lambda _: True
        self.image_pacing: ImagePacing | None = None
        self._plan = plan
        self._shapes = shapes
        self._largest_prefill = plan.buckets.prefill[-1]
        self._largest_decode = plan.buckets.decode[-1]
        self._limits = plan.limits
        self._eos_ids = eos_ids
        self._prefix_caching = prefix_caching
        self._free_slots = list(reversed(range(plan.limits.max_batch_size)))
        self._in_flight: deque[list[Sequence]] = deque()
        self._turn = 0
        self._decode_is_due = False

    def add(
        self, request: Request, guide: GrammarMatcher | None = None, arrived_at: float | None = None
    ) -> None:
        self.waiting.append(sequence := self.make_sequence(request, self._limits.block_size, guide))
        sequence.arrived_at = arrived_at or sequence.arrived_at

    def cancel(self, request_id: int) -> None:
        if sequence := self.running.get(request_id):
            self._finish(sequence)
        else:
            self.waiting = deque(other for other in self.waiting if other.request.id != request_id)

    def schedule(self) -> Step | None:
        """None when nothing can run until a step in flight is recorded, or a request arrives."""
        if self._must_wait():
            return None
        for sequence in self.running.values():
            if sequence.awaits_mask:
                sequence.poll_guide()
        if self._decode_is_due:
            if not self._make_room_to_decode():
                return None
            if step := self._schedule_decode():
                return step
        if step := self._schedule_prefill():
            return step
        self._decode_is_due = True
        return self._schedule_decode() if self._make_room_to_decode() else None

    def record(self, step: Step, results: list[ChunkResult]) -> list[Output]:
        """Takes the results of the oldest step in flight."""
        outputs = []
        for sequence, chunk, result in zip(self._in_flight.popleft(), step.chunks, results, strict=True):
            sequence.steps_in_flight -= 1
            if sequence.finished:
                self._release_when_idle(sequence)
            elif output := self._record_chunk(sequence, chunk, result):
                outputs.append(output)
        return outputs

    def take_back(self) -> None:
        """Preempts the requests of every step in flight, whose results are lost."""
        lost = {sequence for sequences in self._in_flight for sequence in sequences}
        self._in_flight.clear()
        for sequence in sorted(lost, key=lambda each: each.arrived_at, reverse=True):
            sequence.forget_flights()
            if sequence.finished:
                self._release_when_idle(sequence)
            else:
                self._preempt(sequence)

    def _must_wait(self) -> bool:
        """Going on without such a row would halve its pace, where waiting costs the others a little."""
        return bool(self._in_flight) and any(sequence.needs_last_token for sequence in self._in_flight[-1])

    def _schedule_prefill(self) -> Step | None:
        tokens_left, context_left = self.most_prefill_tokens, self._largest_prefill.blocks
        prompts = self._prompts()
        work: list[tuple[Sequence, int]] = []
        while tokens_left and len(work) < self.most_requests and (sequence := next(prompts, None)):
            context = ceil_div(sequence.scheduled, self._limits.block_size)
            if context > context_left:
                break
            wanted = min(sequence.outstanding, tokens_left)
            if count := self._within_image_time(sequence, wanted):
                work.append((sequence, count))
                tokens_left -= count
                context_left -= context
            if count < wanted:  # later prompts keep their place, and may yet find this one's blocks cached
                break
        if not work:
            return None
        tokens, blocks = self.most_prefill_tokens - tokens_left, self._largest_prefill.blocks - context_left
        return self._prefill_step(work, self._shapes.fit("prefill", tokens, blocks))

    def _prompts(self) -> Iterator[Sequence]:
        """Those half read, and then new ones, each admitted as it is asked for."""
        if self.image_pacing is not None:
            self.image_pacing.start_step(has_streams=any(each.generated for each in self.running.values()))
        candidates = chain(list(self.running.values()), iter(self._admit, None))
        # One token is a decode row, whatever its origin.
        return (sequence for sequence in candidates if sequence.outstanding > 1)

    def _within_image_time(self, sequence: Sequence, count: int) -> int:
        """Cuts a chunk short before the first image token that this step cannot have."""
        if self.image_pacing is not None:
            for part in sequence.images_within(sequence.scheduled, sequence.scheduled + count):
                if (taken := self.image_pacing.take(part)) < len(part.offsets):
                    return part.offsets[taken]
        return count

    def _prefill_step(self, work: list[tuple[Sequence, int]], shape: Bucket) -> Step:
        self._decode_is_due = True
        chunks = self._launch(work)
        sampled = sum(chunk.sampling is not None for chunk in chunks)
        scored = sum(len(chunk.score_ids) for chunk in chunks)
        return Step(
            bucket=shape,
            chunks=chunks,
            sample_rows=sampled and self._shapes.fit_prompt_rows(sampled).tokens,
            score_rows=scored and self._shapes.fit_prompt_rows(scored).tokens,
        )

    def _ready_to_decode(self) -> list[Sequence]:
        ready = [sequence for sequence in self.running.values() if sequence.outstanding == 1]
        # A shared block is listed once for each owner, so the list can outgrow the pool. Those
        # left out then go first the next time.
        return sorted(ready, key=lambda sequence: sequence.last_turn)

    def _schedule_decode(self) -> Step | None:
        work, listed = [], 0
        for sequence in self._ready_to_decode()[: self.most_requests]:
            if listed + len(sequence.blocks) > self._largest_decode.blocks:
                break
            work.append((sequence, 1))
            listed += len(sequence.blocks)
        if not work:
            return None
        self._decode_is_due = False
        return self._decode_step(self._launch(work), listed)

    def _decode_step(self, chunks: tuple[Chunk, ...], listed: int) -> Step:
        return Step(
            bucket=self._shapes.fit("decode", len(chunks), listed),
            chunks=chunks,
            sample_rows=self._shapes.fit("sample", len(chunks)).tokens,
        )

    def _launch(self, work: list[tuple[Sequence, int]]) -> tuple[Chunk, ...]:
        self._turn += 1
        self._in_flight.append([sequence for sequence, _ in work])
        for sequence, _ in work:
            sequence.last_turn = self._turn
        return tuple(sequence.take_chunk(count) for sequence, count in work)

    def _admit(self) -> Sequence | None:
        """Starts the first waiting request, with blocks for all its known tokens."""
        if not self.waiting or not self._free_slots:
            return None
        sequence = self.waiting[0]
        shares = self._prefix_caching or sequence.needs_sharing
        reused = self.pool.find_prefix(sequence.reusable_keys()) if shares else []
        fresh = ceil_div(len(sequence.token_ids), self._limits.block_size) - len(reused)
        # Each running request keeps a block in reserve, or the newcomer would be preempted at once.
        if fresh + self.pool.count_unowned(reused) + len(self.running) > self.pool.available:
            return None
        if not self.prepare(sequence.request):
            return None
        self.waiting.popleft()
        self.pool.share(reused)
        if sequence.started_at is None:
            self.prefix_hit_tokens += len(reused) * self._limits.block_size
        blocks = reused + [self.pool.allocate() for _ in range(fresh)]
        sequence.start(self._free_slots.pop(), blocks, len(reused))
        self.running[sequence.request.id] = sequence
        return sequence

    def _make_room_to_decode(self) -> bool:
        """False if that takes a preemption, which must wait until no step is using the blocks."""
        for sequence in list(self.running.values()):
            while sequence.blocks and self._needs_block(sequence):
                if self.pool.available:
                    sequence.blocks.append(self.pool.allocate())
                elif self._in_flight:
                    return False
                else:
                    self._preempt(next(reversed(self.running.values())))
        return True

    def _needs_block(self, sequence: Sequence) -> bool:
        return sequence.scheduled + sequence.outstanding > len(sequence.blocks) * self._limits.block_size

    def _preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self._release_when_idle(sequence)
        self.waiting.appendleft(sequence)
        self.preemptions += 1

    def _record_chunk(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> Output | None:
        request = sequence.request
        if result.error is not None:
            return self._fail(sequence, result.error)
        self._publish_blocks(sequence, chunk.end)
        sequence.prompt_scores += result.prompt_scores
        if result.token is not None:
            try:
                sequence.append(result.token.id)
            except RequestError as error:
                return self._fail(sequence, str(error))
        elif chunk.end < len(sequence.token_ids):
            return None

        finish_reason: FinishReason | None = None
        if result.token is not None and result.token.id in self._eos_ids and sequence.stops_at_eos:
            finish_reason = "eos_token"
        elif sequence.generated >= request.max_new_tokens:
            finish_reason = "length"
        if finish_reason is not None:
            self._finish(sequence)
        if sequence.has_output:
            return Output(request_id=request.id, token=result.token, finish_reason=finish_reason)
        sequence.has_output = True
        assert sequence.started_at is not None
        return Output(
            request_id=request.id,
            token=result.token,
            finish_reason=finish_reason,
            queued_seconds=sequence.started_at - sequence.arrived_at,
            prompt_scores=tuple(sequence.prompt_scores),
        )

    def _publish_blocks(self, sequence: Sequence, computed: int) -> None:
        if self._prefix_caching or sequence.needs_sharing:
            for index in range(sequence.published_blocks, computed // self._limits.block_size):
                self.pool.publish(sequence.blocks[index], sequence.block_key(index))
                sequence.published_blocks = index + 1

    def _fail(self, sequence: Sequence, error: str) -> Output:
        self._finish(sequence)
        return Output(request_id=sequence.request.id, error=error)

    def _finish(self, sequence: Sequence) -> None:
        sequence.finished = True
        del self.running[sequence.request.id]
        self._release_when_idle(sequence)

    def _release_when_idle(self, sequence: Sequence) -> None:
        """A step in flight still writes to the blocks and the slot; the last one frees them."""
        if not sequence.steps_in_flight:
            self.pool.release(sequence.blocks)
            self._free_slots.append(sequence.slot)
            sequence.blocks = []
