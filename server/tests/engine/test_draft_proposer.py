"""The draft model's own cache always holds the request's tokens, whatever the traffic does to it."""

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fake_executor import (
    FakeExecutor,
    drain,
    expected_answer,
    make_engine,
    next_token,
    request,
    requests,
    rules,
)
from sample_facts import IN_PLACE, LLAMA_7B, devices
from tgi_server.planner.planner import draft_plan
from tgi_server.planner.specs import DraftSpec, HeadSpec, Quantization
from tgi_server.protocol.messages import Request, ScoredToken


class FakeDraft(FakeExecutor):
    """Takes an engine's draft steps. It checks the context that it is given, and is usually right."""

    def __init__(self, engine, target):
        super().__init__(draft_plan(engine.plan))
        self.warm_buckets, self._running = target.warm_buckets, engine.scheduler.running
        self._skipped = int(engine.plan.model.draft.head is not None)
        submit, collect = target.submit, target.collect
        target.submit = lambda step: (self, self.submit(step)) if step.is_for_draft_model else submit(step)
        target.collect = lambda handle: self.collect(handle[1]) if handle[0] is self else collect(handle)

    def sample_token(self, context, chunk):
        known = self._running[chunk.request_id].token_ids
        context = known[: self._skipped] + context
        with rules():
            assert context[: len(known)] == known
            assert chunk.sampled_position == len(context)
            assert chunk.token_mask in (None, bytes(context))
            assert not chunk.feature_blocks or len(chunk.feature_blocks) * 16 >= chunk.end
        return ScoredToken(next_token(context) + (sum(context) % 4 == 0), 0.0)


def drafting_engine(device=IN_PLACE, depth=1, is_head=False, window=None, **limits):
    group = replace(LLAMA_7B.cache_groups[0], layers=(0,))
    model = replace(LLAMA_7B, linear_parameters=0, cache_groups=(group, replace(group, window=window)))
    head = HeadSpec((), norms_output=True) if is_head else None
    draft = DraftSpec(name="d", model=model, head=head, quantization=Quantization())
    engine, target = make_engine(device, depth, draft=draft, speculate=3, **limits)
    engine.speculator.fixed_count = 3
    return engine, FakeDraft(engine, target)


def answer(outputs, sent):
    return [output.token.id for output in outputs if output.request_id == sent.id and output.token]


@settings(max_examples=60)
@given(
    device=devices,
    depth=st.integers(1, 2),
    is_head=st.booleans(),
    window=st.sampled_from([None, 7, 33]),
    pool=st.integers(96, 300),
    prefill=st.integers(4, 96),
    actions=st.lists(requests() | st.tuples(st.integers(0, 3), st.integers(1, 20)), max_size=16),
)
def test_any_traffic_and_any_counts_give_right_answers(
    device, depth, is_head, window, pool, prefill, actions
):
    limits = {"max_batch_total_tokens": pool, "max_batch_prefill_tokens": prefill, "max_batch_size": 4}
    (engine, _), sent, outputs = drafting_engine(device, depth, is_head, window, **limits), [], []
    for action in actions:
        if isinstance(action, dict):
            sent.append(Request(id=len(sent), **action))
            engine.add(sent[-1])
        else:
            engine.speculator.fixed_count, steps = action
            outputs += [output for _ in range(steps) for output in engine.step().outputs]
    outputs += drain(engine)
    assert [answer(outputs, each) for each in sent] == list(map(expected_answer, sent))
    assert not engine.speculator.proposer._has_failed
    assert engine.speculator.proposer.kv_cache.usage == engine.status().kv_cache_usage == 0


def test_it_reads_nothing_while_the_count_is_none_and_then_catches_up_a_step_at_a_time():
    engine, draft = drafting_engine(max_batch_prefill_tokens=16)
    engine.speculator.fixed_count = 0
    engine.add(request(0, 40, 50))
    for _ in range(12):
        engine.step()
    assert draft.steps == []
    engine.speculator.fixed_count = 3
    for count in (1, 2):
        assert len(engine.step().outputs) == 1
        assert [step.bucket.kind for step in draft.steps] == ["prefill"] * count
    drain(engine)
    assert engine.status().accepted_draft_tokens > 10


def test_it_reads_a_shared_prefix_once():
    engine, draft = drafting_engine()
    for number in range(2):
        engine.add(request(number, 70 + number))
        drain(engine)
    assert [step.chunks[0].start for step in draft.steps if step.bucket.kind == "prefill"] == [0, 64]


def test_a_step_of_its_own_that_fails_changes_no_answer(caplog):
    engine, draft = drafting_engine()

    def fail_now_and_then(step):
        if len(draft.steps) % 7 == 0:
            raise MemoryError

    draft.fault = fail_now_and_then
    engine.add(sent := request(0, 20, 60))
    assert answer(drain(engine), sent) == expected_answer(sent)
    assert engine.status().accepted_draft_tokens
    assert caplog.text.count("A step of the draft model failed") == 1
