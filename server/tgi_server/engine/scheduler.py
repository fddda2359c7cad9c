"""The continuous-batching scheduler, which chooses each step's tokens and records its results."""

from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from tgi_server.engine.interfaces import EncoderBudget
from tgi_server.engine.kv_cache.connector import KVConnector
from tgi_server.engine.kv_cache.manager import KVCacheManager
from tgi_server.engine.lora_manager import LoRAManager
from tgi_server.engine.packing import Packed, Packing, Padded
from tgi_server.engine.prompt_order import PromptOrder
from tgi_server.engine.request_pool import RequestPool
from tgi_server.engine.sequence import Sequence
from tgi_server.engine.speculation.speculator import DecodeRows, Speculator
from tgi_server.engine.step import Chunk, ChunkResult, Step, StepBudget
from tgi_server.engine.structured_output import GrammarMatcher
from tgi_server.engine.token_filter import NO_TOKEN_LEFT
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import FinishReason, Output, Request, Sampling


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
        self.requests = RequestPool(
            plan, kv_cache, connector, lora, speculator.proposer if speculator else None
        )
        self.kv_cache, self.waiting, self.running = kv_cache, self.requests.waiting, self.requests.running
        self.draft_tokens = self.accepted_draft_tokens = 0
        self._order = PromptOrder(self.requests)
        self._stages = plan.parallel.pipeline
        self._speculator = speculator
        if self._stages > 1:
            steps_in_flight = self._stages
        step_tokens = plan.buckets.prefill[-1].tokens if plan.generates else 0
        self.budget = StepBudget(plan.limits.max_batch_size, step_tokens, steps_in_flight)
        self._block_size = plan.limits.block_size
        self._buckets = buckets
        self._packing: Packing = (packing or (Padded if plan.model.uses_fallback else Packed))(plan, buckets)
        self._eos_ids = eos_ids
        self._encoder_budget = encoder_budget
        # The tokens of an image that attend to each other, which one step must therefore hold.
        self.unsplit_tokens = plan.model.vision.unsplit_tokens if plan.model.vision else 0
        self._is_decode_due = False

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
        self.requests.add(sequence)

    def schedule(self) -> Step | None:
        """Returns the next step, or None if nothing can run until a step is recorded or a request comes."""
        if len(self.requests.in_flight) >= self.budget.steps_in_flight or self._waits_to_draft():
            return None
        for sequence in self.running.values():
            if sequence.awaits_mask:
                sequence.poll_mask()
        if not self.requests.has_prompts:
            self._is_decode_due = True
        if self._is_decode_due:
            if not self._grow_block_tables():
                return None
            if step := self._schedule_decode():
                return step
        if self.requests.has_several_tenants and self.waiting and not self.requests.make_room():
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
        for index, sequence in enumerate(self.requests.in_flight[-1]):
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
        for sequence, chunk, result in zip(
            self.requests.in_flight.popleft(), step.chunks, results, strict=True
        ):
            if chunk.is_draft:
                if not sequence.accept_draft(chunk):
                    continue
                self.accepted_draft_tokens += 1
            else:
                sequence.steps_in_flight -= 1
            if sequence.is_finished:
                self.requests.free_when_idle(sequence)
            elif output := self._record_chunk(sequence, chunk, result):
                outputs.append(output)
        return outputs

    def _grow_block_tables(self) -> bool:
        return self.requests.grow_block_tables(self.budget.prefill_tokens)

    def _schedule_prefill(self) -> Step | None:
        streams = self._decode_candidates() if self._packing.mixes_steps else []
        rows = streams if self._may_mix(streams) else []
        if not (spans := self._choose_chunks(len(rows))):
            return None
        mixed = spans | {each: range(each.num_scheduled, each.num_scheduled + 1) for each in rows}
        if rows and self._fits_prefill(mixed):
            spans = mixed
            self.requests.charge_tokens(rows)
        else:
            rows = []
        size = self._packing.prefill_size(list(spans.values()))
        # A prompt that has overtaken a long one is not cut, or its rest would wait for that one's turn.
        may_cut = not (self.unsplit_tokens and any(sequence.request.images for sequence in spans))
        if (
            may_cut
            and not self._order.is_long_prompt_due
            and (tokens := self._packing.prefill_tokens(size)) < size.tokens
        ):
            spans = _first_tokens(spans, tokens)
            size = self._packing.prefill_size(list(spans.values()))
        bucket = self._buckets.fit(size)
        for sequence in spans:
            sequence.num_scheduled = self._packing.prefill_start(sequence.num_scheduled, bucket)
        chunks = tuple(each.schedule_chunk(span.stop - each.num_scheduled) for each, span in spans.items())
        self.requests.start_step(list(spans))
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
        for sequence in self._order.prompts(self.budget):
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
        self.requests.charge_tokens(sequences)
        rows = DecodeRows(sequences, chunks, self._packing.decode_size(chunks, blocks))
        if self._speculator is not None:
            may_draft = self._stages > 1 or not self.requests.in_flight
            rows = self._speculator.add_drafts(rows, may_draft=may_draft, spare_blocks=len(self.running))
            self.draft_tokens += len(rows.chunks) - len(chunks)
        self.requests.start_step(rows.sequences)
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
        if not (
            self.requests.in_flight
            and self._stages == 1
            and self._speculator
            and self._speculator.is_drafting
        ):
            return False
        return not all(sequence.has_prefill for sequence in self.running.values())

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
            self.requests.finish(sequence)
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

    def _fail(self, sequence: Sequence, error: str) -> Output:
        self.requests.finish(sequence)
        return Output(request_id=sequence.request.id, error=error)


def _first_tokens(spans: dict[Sequence, range], count: int) -> dict[Sequence, range]:
    """Shortens a step's chunks from the end, to `count` tokens in all."""
    kept = {}
    for sequence, span in spans.items():
        if count > 0:
            kept[sequence] = span[:count]
        count -= len(span)
    return kept
