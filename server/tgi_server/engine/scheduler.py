"""The continuous-batching scheduler, which chooses each step's tokens and records its results."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain, islice
from operator import attrgetter
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.engine.fair_share import FairShare
from tgi_server.engine.interfaces import EncoderBudget
from tgi_server.engine.kv_cache.connector import KVConnector
from tgi_server.engine.kv_cache.manager import BlockTables, KVCacheManager
from tgi_server.engine.lora_manager import LoRAManager
from tgi_server.engine.packing import Packed, Packing, Padded
from tgi_server.engine.request_queue import RequestQueue
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.speculation.speculator import DecodeRows, Speculator
from tgi_server.engine.step import NO_LORA_SLOT, Chunk, ChunkResult, Step
from tgi_server.engine.structured_output import GrammarMatcher
from tgi_server.engine.token_filter import NO_TOKEN_LEFT
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import FinishReason, Output, Request, Sampling


class StepBudget(NamedTuple):
    """The most that the scheduler puts in one step, and the most steps that it keeps in flight."""

    requests: int
    prefill_tokens: int
    steps_in_flight: int


class Scheduler:
    """Starts requests in the order of its queue.

    Decode rows join each prefill step, or else the two kinds of step alternate, so that neither starves.
    """

    def __init__(
        self,
        plan: Plan,
        buckets: BucketManager,
        kv_cache: KVCacheManager,
        eos_ids: frozenset[int],
        *,
        steps_in_flight: int = 1,
        connector: KVConnector | None = None,
        lora: LoRAManager | None = None,
        encoder_budget: EncoderBudget | None = None,
        packing: Callable[[Plan, BucketManager], Packing] | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.kv_cache = kv_cache
        self.waiting: RequestQueue[Sequence] = RequestQueue()
        self.running: dict[int, Sequence] = {}  # by request id, the oldest first
        self.prefix_hit_tokens = self.preemptions = self.draft_tokens = self.accepted_draft_tokens = 0
        self._stages = plan.parallel.pipeline
        self._speculator = speculator
        if self._stages > 1:
            steps_in_flight = self._stages
        step_tokens = plan.buckets.prefill[-1].tokens if plan.generates else 0
        self.budget = StepBudget(plan.limits.max_batch_size, step_tokens, steps_in_flight)
        self._plan = plan
        self._block_size = plan.limits.block_size
        self._buckets = buckets
        self._packing: Packing = (packing or (Padded if plan.model.uses_fallback else Packed))(plan, buckets)
        self._eos_ids = eos_ids
        self._connector = connector
        self._lora = lora
        self._encoder_budget = encoder_budget
        self._fair_share = FairShare(plan, kv_cache, lora, self.waiting, self.running)
        self._tenants: set[str] = set()  # all that have sent a request; one alone has nothing to share
        # The tokens of an image that attend to each other, which one step must therefore hold.
        self.unsplit_tokens = plan.model.vision.unsplit_tokens if plan.model.vision else 0
        self._free_slots = list(reversed(range(plan.limits.max_batch_size)))
        self._in_flight: deque[list[Sequence]] = deque()  # for each step, the sequence of each chunk
        self._num_steps = 0
        self._is_decode_due = False
        self._is_long_prompt_due = False  # short prompts overtook it in the last prefill step

    def add(
        self,
        request: Request,
        matcher: GrammarMatcher | None = None,
        arrived_at: float | None = None,
        parent_id: int | None = None,
    ) -> None:
        """Queues a request. One with a `parent_id` continues that request from its retained blocks."""
        sequence = Sequence(request, self._block_size, matcher, parent_id)
        sequence.arrived_at = arrived_at or sequence.arrived_at
        self._tenants.add(request.tenant)
        # A fork goes first, or each token of a beam would wait for the whole queue.
        self.waiting.add(sequence, first=parent_id is not None)

    def cancel(self, request_id: int) -> None:
        """Removes a request wherever it is, and frees any blocks that were retained for it."""
        was_retained = self.kv_cache.release(request_id)
        if sequence := self.running.get(request_id):
            self._finish(sequence)
        elif not was_retained:
            self.waiting.remove(request_id)

    def schedule(self) -> Step | None:
        """Returns the next step, or None if nothing can run until a step is recorded or a request comes."""
        if len(self._in_flight) >= self.budget.steps_in_flight or self._waits_to_draft():
            return None
        for sequence in self.running.values():
            if sequence.awaits_mask:
                sequence.poll_mask()
        if self._is_decode_due:
            if not self._grow_block_tables():
                return None
            if step := self._schedule_decode():
                return step
        if len(self._tenants) > 1 and self.waiting and not self._make_room():
            return None
        if self._packing.mixes_steps and not self._grow_block_tables():
            return None
        if step := self._schedule_prefill():
            return step
        self._is_decode_due = True
        return self._schedule_decode() if self._grow_block_tables() else None

    def complete_deferred(self, step: Step) -> Step:
        """Fills in the tokens and masks of the last step, once every step before it has been recorded."""
        chunks = list(step.chunks)
        for index, sequence in enumerate(self._in_flight[-1]):
            if not sequence.needs_last_token:
                continue
            if sequence.is_finished:  # its result will be dropped
                chunks[index] = replace(chunks[index], sampling=Sampling(), token_mask=None)
            else:
                mask = sequence.token_mask(chunks[index].end)
                chunks[index] = replace(chunks[index], token_ids=(sequence.token_ids[-1],), token_mask=mask)
        return replace(step, chunks=tuple(chunks), defers_sampling=False)

    def record(self, step: Step, results: list[ChunkResult]) -> list[Output]:
        """Applies the results of the oldest step in flight, and returns the requests' outputs."""
        outputs = []
        for sequence, chunk, result in zip(self._in_flight.popleft(), step.chunks, results, strict=True):
            if chunk.is_draft:
                if not sequence.accept_draft(chunk):
                    continue
                self.accepted_draft_tokens += 1
            else:
                sequence.steps_in_flight -= 1
            if sequence.is_finished:
                self._free_when_idle(sequence)
            elif output := self._record_chunk(sequence, chunk, result):
                outputs.append(output)
        return outputs

    def preempt_steps_in_flight(self) -> None:
        """Preempts the requests of every step in flight, whose results have been lost."""
        lost = {sequence for sequences in self._in_flight for sequence in sequences}
        self._in_flight.clear()
        for sequence in sorted(lost, key=lambda each: each.arrived_at, reverse=True):
            sequence.discard_steps_in_flight()
            if sequence.is_finished:
                self._free_when_idle(sequence)
            else:
                self.preempt(sequence)

    def _schedule_prefill(self) -> Step | None:
        streams = self._decode_candidates() if self._packing.mixes_steps else []
        rows = streams if self._may_mix(streams) else []
        if not (spans := self._choose_chunks(len(rows))):
            return None
        mixed = spans | {each: range(each.num_scheduled, each.num_scheduled + 1) for each in rows}
        if rows and self._fits_prefill(mixed):
            spans = mixed
            self._charge_tokens(rows)
        else:
            rows = []
        size = self._packing.prefill_size(list(spans.values()))
        # A prompt that has overtaken a long one is not cut, or its rest would wait for that one's turn.
        may_cut = not (self.unsplit_tokens and any(sequence.request.images for sequence in spans))
        if (
            may_cut
            and not self._is_long_prompt_due
            and (tokens := self._packing.prefill_tokens(size)) < size.tokens
        ):
            spans = _first_tokens(spans, tokens)
            size = self._packing.prefill_size(list(spans.values()))
        bucket = self._buckets.fit(size)
        for sequence in spans:
            sequence.num_scheduled = self._packing.prefill_start(sequence.num_scheduled, bucket)
        chunks = tuple(each.schedule_chunk(span.stop - each.num_scheduled) for each, span in spans.items())
        self._start_step(list(spans))
        self._is_decode_due = not self._packing.mixes_steps or len(rows) < len(streams)
        sampled = sum(chunk.sampling is not None for chunk in chunks)
        scored = sum(len(chunk.score_ids) for chunk in chunks)
        return Step(
            bucket=bucket,
            unpadded=size,
            chunks=chunks,
            sample_rows=sampled and self._buckets.fit_sampling_rows(sampled).tokens,
            score_rows=scored and self._buckets.fit_sampling_rows(scored).tokens,
            decode_rows=len(rows),
        )

    def _may_mix(self, streams: list[Sequence]) -> bool:
        """Returns whether all these decode rows may join a prefill step, and leave it half of its tokens."""
        return (
            len(streams) <= min(self.budget.requests - 1, self.budget.prefill_tokens // 2)
            and not (self._speculator and self._speculator.is_drafting)
            and not any(each.num_placeholders for each in streams)
        )

    def _fits_prefill(self, spans: dict[Sequence, range]) -> bool:
        size = self._packing.prefill_size(list(spans.values()))
        return size.tokens <= self.budget.prefill_tokens and self._buckets.find(size) is not None

    def _choose_chunks(self, decode_rows: int) -> dict[Sequence, range]:
        """Returns the positions of each prompt that the next prefill step can take beside its decode rows."""
        if self._encoder_budget is not None:
            has_streams = any(sequence.num_generated for sequence in self.running.values())
            self._encoder_budget.start_step(has_streams=has_streams)
        max_prompts = min(self.budget.requests - decode_rows, self._packing.max_prompts)
        room = self.budget.prefill_tokens - decode_rows
        spans: dict[Sequence, range] = {}
        for sequence in self._prompts():
            start = sequence.num_scheduled
            allocated = sequence.block_tables.num_blocks * self._block_size - start
            if not spans and room < sequence.num_unscheduled <= room + decode_rows:
                room += decode_rows  # its first token would otherwise wait for one more step
            wanted = min(sequence.num_unscheduled, allocated, room)
            if state := sequence.block_tables.state:
                wanted = min(wanted, state.tokens_until_save(start) or wanted)
            if self.unsplit_tokens:
                wanted = sequence.before_split_image(wanted)
            if spans and not self._packing.can_pack(list(spans.values()), range(start, start + wanted)):
                break
            if count := self._within_encoder_budget(sequence, wanted):
                spans[sequence] = range(start, start + count)
                room -= count
            # After an unfinished prompt, later ones keep their place, and may yet find its blocks cached.
            if count < sequence.num_unscheduled or not room or len(spans) == max_prompts:
                break
        return spans

    def _prompts(self) -> Iterator[Sequence]:
        """Yields the prompts in order of arrival, admitting each only when it is asked for.

        A prompt that takes several steps gives every other step to those that may overtake it, if any.
        """
        may_overtake, self._is_long_prompt_due = not self._is_long_prompt_due, False
        for sequence in filter(
            _has_prefill, chain(list(self.running.values()), iter(self._admit_next, None))
        ):
            if may_overtake and self._is_long(sequence, sequence.block_tables):
                for other in filter(_has_prefill, self._overtakers(sequence)):
                    self._is_long_prompt_due = True
                    yield other
                if self._is_long_prompt_due:
                    return
            yield sequence

    def _overtakers(self, long: Sequence) -> Iterator[Sequence]:
        """Yields the prompts behind a long one that are short, more urgent, or another tenant's."""
        tenant, running = long.request.tenant, list(self.running.values())
        behind = running[running.index(long) + 1 :]
        if len(self._tenants) > 1:
            busy = {each.request.tenant for each in running if _has_prefill(each)}
            for sequence in self._fair_share.candidates():
                if sequence.request.tenant not in busy and self._admit(sequence):
                    yield sequence
            others = [each for each in behind if each.request.tenant != tenant]
            yield from sorted(others, key=attrgetter("last_step"))

        def may_overtake(sequence: Sequence, prefix: BlockTables) -> bool:
            return sequence.request.priority < long.request.priority or not self._is_long(sequence, prefix)

        for sequence in behind:
            if sequence.request.tenant == tenant and may_overtake(sequence, sequence.block_tables):
                yield sequence
        for sequence in list(islice(self.waiting, len(self._free_slots) and self.budget.requests)):
            if may_overtake(sequence, self.kv_cache.cached_prefix(sequence.prefix_hashes())):
                if self._admit(sequence) is None:
                    return
                yield sequence

    def _is_long(self, sequence: Sequence, prefix: BlockTables) -> bool:
        """Returns whether the tokens after a sequence's cached prefix take more than one step."""
        return len(sequence.token_ids) - prefix.num_computed_tokens > self.budget.prefill_tokens

    def _within_encoder_budget(self, sequence: Sequence, count: int) -> int:
        """Shortens a chunk so that it ends before the first image token that this step cannot encode."""
        if self._encoder_budget is not None:
            for part in sequence.images_within(sequence.num_scheduled, sequence.num_scheduled + count):
                if (reserved := self._encoder_budget.reserve(part)) < len(part.offsets):
                    return part.offsets[reserved]
        return count

    def _schedule_decode(self) -> Step | None:
        sequences: list[Sequence] = []
        blocks = 0
        for sequence in self._decode_candidates():
            grown = self._packing.add_decode_row(len(sequences), blocks, sequence.block_tables.num_blocks)
            if grown is not None:
                sequences.append(sequence)
                blocks = grown
        if not sequences:
            return None
        defers_sampling = any(each.needs_last_token and each.num_placeholders for each in sequences)
        chunks = [sequence.schedule_chunk(1) for sequence in sequences]
        self._charge_tokens(sequences)
        rows = DecodeRows(sequences, chunks, self._packing.decode_size(chunks, blocks))
        if self._speculator is not None:
            may_draft = self._stages > 1 or not self._in_flight
            rows = self._speculator.add_drafts(rows, may_draft=may_draft, spare_blocks=len(self.running))
            self.draft_tokens += len(rows.chunks) - len(chunks)
        self._start_step(rows.sequences)
        self._is_decode_due = False
        return Step(
            bucket=self._buckets.fit(rows.size),
            unpadded=rows.size,
            chunks=tuple(rows.chunks),
            sample_rows=self._buckets.fit(Bucket("sample", len(rows.chunks))).tokens,
            defers_sampling=defers_sampling,
            draft_count=rows.draft_count,
        )

    def _decode_candidates(self) -> list[Sequence]:
        decoding = [sequence for sequence in self.running.values() if sequence.num_unscheduled == 1]
        ready = [each for each in decoding if not each.num_placeholders or self._can_run_ahead(each)]
        ready.sort(key=attrgetter("last_step"))  # those that a step left out go first in the next
        # Each of a pipeline's steps in flight takes an even share of the rows.
        return ready[: min(self.budget.requests, ceil_div(len(decoding), self._stages))]

    def _can_run_ahead(self, sequence: Sequence) -> bool:
        """Returns whether the sequence's next row may start from a placeholder for its last token."""
        # In a pipeline the last stage samples the token, and the first one needs it. A slow grammar mask
        # would hold up the sampling of every other row.
        return self._stages == 1 and not (sequence.matcher and sequence.matcher.is_slow)

    def _waits_to_draft(self) -> bool:
        """Returns whether the step in flight must end first, since drafts start from the last token."""
        if not (self._in_flight and self._stages == 1 and self._speculator and self._speculator.is_drafting):
            return False
        return not all(map(_has_prefill, self.running.values()))

    def _charge_tokens(self, sequences: list[Sequence]) -> None:
        """Counts a decode row of each sequence against its tenant's share."""
        if len(self._tenants) > 1 and self.waiting:
            for sequence in sequences:
                self.waiting.charge(sequence.request.tenant, 1)

    def _start_step(self, sequences: list[Sequence]) -> None:
        self._num_steps += 1
        self._in_flight.append(sequences)
        for sequence in sequences:
            sequence.last_step = self._num_steps

    def _make_room(self) -> bool:
        """Preempts for the tenants that are short of their share. Returns False if that must wait a step."""
        for sequence, victims in self._fair_share.claims(self._num_steps):
            if self._admit(sequence):  # its prefix was cached
                return True
            if self._in_flight:
                return False
            for victim in victims:
                self.preempt(victim)
                if self._admit(sequence):
                    break
            return True
        return True

    def _admit_next(self) -> Sequence | None:
        """Starts the first request. If it must wait, so do the rest of the queue, and none starves."""
        if not self.waiting or not self._free_slots:
            return None
        if self.waiting.num_tenants == 1:
            return self._admit(self.waiting.peek())
        return next(filter(None, map(self._admit, self._fair_share.candidates())), None)

    def _admit(self, sequence: Sequence) -> Sequence | None:
        """Starts a waiting request and returns it, unless there is no room."""
        if not self._free_slots:
            return None
        adapter, lora = sequence.request.adapter, self._lora if sequence.request.adapter else None
        in_use = [each.request.adapter for each in self.running.values()] if lora else []
        if lora and not lora.can_activate(adapter, in_use):
            return None
        tables = self._allocate(sequence)
        if tables is None and self._may_reclaim_for(sequence) and self.kv_cache.reclaim():
            tables = self._allocate(sequence)
        if tables is None:
            return None
        if sequence.started_at is None:
            sequence.cached_tokens = tables.num_cached * self._block_size
            self.prefix_hit_tokens += sequence.cached_tokens
            self.waiting.charge(sequence.request.tenant, len(sequence.token_ids) - tables.num_computed_tokens)
        lora_slot = lora.activate(adapter, in_use) if lora else NO_LORA_SLOT
        sequence.start(self._free_slots.pop(), lora_slot, tables, self._num_steps)
        self.waiting.remove(sequence.request.id)
        self.running[sequence.request.id] = sequence
        if self._connector is not None:
            self._connector.start_load(sequence)
        return sequence

    def _may_reclaim_for(self, sequence: Sequence) -> bool:
        """Returns whether beam searches must give up the blocks that they keep between their tokens."""
        if not self.running:
            return not self._in_flight
        tenant, is_fork = sequence.request.tenant, sequence.parent_id is not None
        return bool(self.kv_cache.retained) and not is_fork and self._fair_share.is_shut_out(tenant)

    def _allocate(self, sequence: Sequence) -> BlockTables | None:
        # A block stays free for each running request, or the new one would be preempted at once.
        num_tokens, watermark = len(sequence.token_ids), len(self.running)
        if sequence.parent_id is not None and sequence.parent_id in self.kv_cache.retained:
            return self.kv_cache.fork(sequence.parent_id, num_tokens, watermark)
        return self.kv_cache.allocate(num_tokens, sequence.prefix_hashes(), watermark)

    def _grow_block_tables(self) -> bool:
        """Gives each sequence room for its next chunk. Returns False if a preemption must wait for a step."""
        for sequence in list(self.running.values()):
            tables = sequence.block_tables
            if len(sequence.token_ids) + sequence.num_placeholders <= tables.num_blocks * self._block_size:
                continue  # the usual case, which is quicker to test for
            end = sequence.num_scheduled + min(sequence.num_unscheduled, self.budget.prefill_tokens)
            while 0 < tables.num_blocks * self._block_size < end:
                if self.kv_cache.append_block(tables):
                    continue
                if self._in_flight:
                    return False
                if not self.kv_cache.reclaim():
                    self.preempt(self._fair_share.last_in_line())
        return True

    def _record_chunk(self, sequence: Sequence, chunk: Chunk, result: ChunkResult) -> Output | None:
        request, token, end = sequence.request, result.token, chunk.end
        if result.error is not None:
            is_dead_end = chunk.token_mask is not None and not any(chunk.token_mask)
            return self._fail(sequence, NO_TOKEN_LEFT if is_dead_end else result.error)
        if end // self._block_size > sequence.block_tables.num_cached:
            self.kv_cache.advance(sequence.block_tables, end, sequence.block_hash)
        if result.prompt_scores:
            sequence.prompt_scores += result.prompt_scores
        if token is not None:
            try:
                sequence.append(token.id)
            except RequestError as error:
                return self._fail(sequence, str(error))
        elif end < len(sequence.token_ids):
            return None

        finish_reason: FinishReason | None = None
        if token is not None and token.id in self._eos_ids and sequence.stops_at_eos:
            finish_reason = "eos_token"
        elif len(sequence.token_ids) >= sequence.max_length:
            finish_reason = "length"
        if finish_reason is not None:
            if request.keeps_blocks and token is not None:
                is_beam = request.beams is not None
                self.kv_cache.retain(request.id, sequence.block_tables, end, is_reclaimable=is_beam)
            self._finish(sequence)
        if sequence.has_output:
            return Output(request_id=request.id, token=token, finish_reason=finish_reason)
        sequence.has_output = True
        assert sequence.started_at is not None
        return Output(
            request_id=request.id,
            token=token,
            finish_reason=finish_reason,
            queued_seconds=sequence.started_at - sequence.arrived_at,
            cached_tokens=sequence.cached_tokens,
            prompt_scores=tuple(sequence.prompt_scores),
        )

    def preempt(self, sequence: Sequence) -> None:
        del self.running[sequence.request.id]
        self._free_when_idle(sequence)
        self.waiting.add(sequence, first=True)
        self.preemptions += 1

    def _fail(self, sequence: Sequence, error: str) -> Output:
        self._finish(sequence)
        return Output(request_id=sequence.request.id, error=error)

    def _finish(self, sequence: Sequence) -> None:
        sequence.is_finished = True
        del self.running[sequence.request.id]
        self._free_when_idle(sequence)

    def _free_when_idle(self, sequence: Sequence) -> None:
        """Frees the sequence's blocks and slot, unless a step in flight still writes to them."""
        if not sequence.steps_in_flight:
            self.kv_cache.free(sequence.block_tables)
            self._free_slots.append(sequence.slot)
            if self._speculator is not None:
                self._speculator.proposer.release(sequence)


def _has_prefill(sequence: Sequence) -> bool:
    # A single token is a decode row, even if it is the end of a prompt.
    return not sequence.num_placeholders and sequence.num_unscheduled > 1


def _first_tokens(spans: dict[Sequence, range], count: int) -> dict[Sequence, range]:
    """Shortens a step's chunks from the end, to `count` tokens in all."""
    kept = {}
    for sequence, span in spans.items():
        if count > 0:
            kept[sequence] = span[:count]
        count -= len(span)
    return kept
