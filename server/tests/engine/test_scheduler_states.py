"""The scheduler as a state machine: arrivals, cancellations, preemptions, evictions and failed steps."""

from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from fake_executor import drain, expected_answer, make_engine, request, requests
from sample_facts import devices
from tgi_server.engine.step import NULL_BLOCK
from tgi_server.protocol.messages import Request

BLOCK = 16
SEEN = Counter()


class Traffic(RuleBasedStateMachine):
    @initialize(
        device=devices,
        depth=st.integers(1, 3),
        pool=st.integers(96, 176),
        prefill=st.integers(8, 96),
        rows=st.integers(1, 6),
        speculate=st.sampled_from([0, 0, 3]),
        is_pipeline=st.booleans(),
        window=st.sampled_from([None, 1, 10, 17, 30]),
        host_bytes=st.sampled_from([None, 2**26, 2**29]),
    )
    def start(self, device, depth, pool, prefill, rows, speculate, is_pipeline, window, host_bytes):
        limits = {"max_batch_total_tokens": pool, "max_batch_prefill_tokens": prefill, "max_batch_size": rows}
        limits["pipeline_parallel_size"] = depth if is_pipeline else 1
        self.engine, self.executor = make_engine(
            device, depth, windows=(None, window), speculate=speculate, kv_offload_size=host_bytes, **limits
        )
        self.live, self.tokens, self.waited, self.failures_left = {}, {}, 0, 2
        # Time for all that run to read a whole context, in turns with decoding and with short prompts.
        self.max_wait = 4 * (rows + 1) * (96 // min(prefill, BLOCK) + depth)

    @rule(fields=requests())
    def arrive(self, fields):
        self.add(Request(id=len(self.tokens), **fields))

    @rule(steps=st.integers(1, 40))
    def run(self, steps):
        for _ in range(steps):
            self.step()

    @rule(first=st.integers(1, 200))
    def crowd(self, first):
        """Short prompts with long answers, which outgrow the pool."""
        for number in range(4):
            self.add(request(len(self.tokens), 3, 60, first=first + number))

    @precondition(lambda self: self.live)
    @rule(first=st.integers(1, 200), length=st.integers(1, 80))
    def flood(self, first, length):
        """Newcomers keep coming, and evict every cached prefix. All that came before must end even so."""
        last, before = max(self.live), self.engine.kv_cache.pools[0]._block_by_hash.keys() | set()
        while self.live and min(self.live) <= last:
            while len(self.engine.scheduler.waiting) < 2:
                self.add(request(len(self.tokens), length, 6, first=(first + len(self.tokens)) % 256))
            self.step()
        SEEN["evictions"] += bool(before - self.engine.kv_cache.pools[0]._block_by_hash.keys())

    @precondition(lambda self: self.live)
    @rule(choice=st.integers(0, 50))
    def cancel(self, choice):
        request_id = list(self.live)[choice % len(self.live)]
        self.engine.cancel(request_id)
        del self.live[request_id]
        self.waited = 0
        SEEN["cancellations"] += 1

    @precondition(lambda self: self.live and self.failures_left)
    @rule()
    def run_out_of_memory(self):
        def fail_once(step):
            self.executor.fault, self.waited = lambda step: None, 0
            SEEN["failures"] += 1
            raise MemoryError

        self.executor.fault = fail_once
        self.failures_left -= 1

    @invariant()
    def each_block_and_slot_is_counted_once(self):
        scheduler = self.engine.scheduler
        holders = {
            *scheduler.running.values(),
            *(each for step in scheduler.requests.in_flight for each in step),
        }
        for group, pool in enumerate(scheduler.kv_cache.pools):
            owners = Counter(block for each in holders for block in each.block_tables.groups[group])
            del owners[NULL_BLOCK]
            assert owners == +Counter(dict(enumerate(pool.ref_counts)))
            assert len(owners) + pool.num_free == pool.size
        slots = [*scheduler.requests.free_slots, *(sequence.slot for sequence in holders)]
        assert sorted(slots) == list(range(self.engine.plan.limits.max_batch_size))

    def teardown(self):
        if hasattr(self, "engine"):
            while self.live:
                self.step()
            assert drain(self.engine) == []
            assert self.engine.status().kv_cache_usage == 0
            SEEN["prefix hits"] += self.engine.status().prefix_hit_tokens
            SEEN["loads"] += self.engine.status().host_loaded_blocks
            SEEN["preemptions"] += self.engine.status().preemptions * (self.failures_left == 2)

    def add(self, sent):
        self.live[sent.id], self.tokens[sent.id] = sent, []
        self.engine.add(sent)

    def step(self):
        """Nobody starves if the oldest request never waits long for a token, as each becomes the oldest."""
        oldest = min(self.live, default=None)
        self.waited += 1
        for output in self.engine.step().outputs:
            assert output.error is None
            self.tokens[output.request_id] += [output.token.id] if output.token else []
            if output.finish_reason:
                assert self.tokens[output.request_id] == expected_answer(self.live.pop(output.request_id))
            if output.request_id == oldest:
                self.waited = 0
        self.waited *= oldest is not None
        assert self.waited <= self.max_wait


@pytest.mark.parametrize("examples", [100, pytest.param(1500, marks=pytest.mark.release)])
def test_no_request_starves_and_no_block_is_lost(examples):
    SEEN.clear()
    run_state_machine_as_test(Traffic, settings=settings(max_examples=examples, stateful_step_count=40))
    assert set(+SEEN) == {"evictions", "cancellations", "failures", "prefix hits", "loads", "preemptions"}
