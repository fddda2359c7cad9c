"""How tenants share the engine, counted in steps and tokens on a stand-in for the accelerator."""

import itertools
from collections import Counter
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_executor import drain, expected_answer, make_engine, request, requests
from tgi_server.engine.request_queue import RequestQueue
from tgi_server.protocol.messages import Beams, Request

FEW_STEPS = 8
FULL = {
    "slots": {"max_batch_size": 4},
    "blocks": {"max_batch_size": 16, "max_batch_total_tokens": 256},
    "one slot": {"max_batch_size": 1},
    "one request's blocks": {"max_batch_size": 4, "max_batch_total_tokens": 96},
}


def run(engine, steps):
    return [output for _ in range(steps) for output in engine.step().outputs]


def start_within(engine, steps, *newcomers):
    """Adds the requests, checks that each has a token after so many steps, and returns the outputs."""
    for each in newcomers:
        engine.add(each)
    outputs = run(engine, steps)
    assert {each.id for each in newcomers} <= {output.request_id for output in outputs}
    return outputs


def assert_right_answers(sent, outputs):
    for each in sent:
        tokens = [output.token.id for output in outputs if output.request_id == each.id and output.token]
        assert tokens == expected_answer(each)


@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("shares_prefix", [False, True])
@pytest.mark.parametrize("full", FULL)
def test_a_request_starts_within_a_few_steps_of_another_tenants_flood(full, shares_prefix, depth):
    engine, _ = make_engine(depth=depth, **FULL[full])
    flood = [request(n, 40, 56, first=1 if shares_prefix else n + 2, tenant="a") for n in range(20)]
    for each in flood:
        engine.add(each)
    outputs = run(engine, 12)
    newcomer = request(99, 50, 20, first=99, tenant="b", priority=5)
    outputs += start_within(engine, FEW_STEPS, newcomer)
    assert_right_answers([*flood, newcomer], outputs + drain(engine))


def test_a_tenant_gets_its_share_of_the_slots_and_no_more_by_preempting():
    engine, _ = make_engine(max_batch_size=6)
    for n in range(20):
        engine.add(request(n, 4, 90, tenant="a"))
    run(engine, 5)
    for n in range(20, 40):
        engine.add(request(n, 4, 90, tenant="b"))
    run(engine, 60)
    assert Counter(each.request.tenant for each in engine.scheduler.running.values()) == {"a": 3, "b": 3}
    assert engine.status().preemptions == 3


def test_requests_that_follow_each_other_all_start_at_once():
    engine, _ = make_engine(max_batch_size=4)
    for n in range(50):
        engine.add(request(n, 4, 90, tenant="a"))
    for n in range(100, 110):
        start_within(engine, 3, request(n, 90, 1, first=n, tenant="b"))


def test_long_prompts_of_several_tenants_take_turns():
    engine, _ = make_engine(max_total_tokens=256, max_batch_prefill_tokens=16)
    for n in range(3):
        engine.add(request(n, 250, 1, first=n + 2, tenant="a"))
    run(engine, 2)
    engine.add(request(3, 250, 1, first=5, tenant="b"))
    run(engine, 2)
    start_within(engine, 14, request(4, 40, 1, first=6, tenant="c"))


def test_a_flood_of_beam_searches_gives_way():
    engine, _ = make_engine(max_batch_size=8, max_batch_total_tokens=160)
    for n in range(6):
        engine.add(request(n, 30, 60, first=n + 2, tenant="a", beams=Beams(width=3)))
    run(engine, 20)
    outputs = start_within(engine, FEW_STEPS, request(99, 60, 4, first=99, tenant="b"))
    assert sum(bool(output.hypotheses) for output in outputs + drain(engine)) == 6


def test_a_flood_on_the_only_lora_slot_gives_way():
    engine, executor = make_engine(max_batch_size=8)
    executor.load_adapter = lambda slot, files: None
    engine.lora._spec, engine.lora.files = SimpleNamespace(slots=1), {"x": None, "y": None}
    for n in range(20):
        engine.add(request(n, 4, 90, tenant="a", adapter="x"))
    run(engine, 10)
    start_within(engine, FEW_STEPS, request(99, 4, tenant="b", adapter="y"))


def test_a_preempted_request_is_not_starved_by_a_stream_of_small_ones():
    engine, _ = make_engine(max_batch_size=4, max_batch_total_tokens=96, prefix_caching=False)
    engine.add(request(0, 84, 12, tenant="a"))
    ids, live = itertools.count(1), {}
    for _ in range(1000):
        for tenant in sorted({"b", "c"} - {*live.values()}):
            engine.add(request(number := next(ids), 3, 7 + number % 5, tenant=tenant))
            live[number] = tenant
        for output in engine.step().outputs:
            if output.finish_reason and live.pop(output.request_id, None) is None:
                return
    pytest.fail("the large request never ended")


@pytest.mark.parametrize("shapes", [((8, 24), (8, 24)), ((80, 4), (4, 30)), ((4, 90), (4, 6))])
def test_tenants_with_backlogs_get_equal_tokens_whatever_their_requests_and_priorities(shapes):
    engine, _ = make_engine(max_batch_size=6, prefix_caching=False)
    sent, ids = {}, itertools.count()
    for tenant, (prompt, answer), priority in zip("ab", shapes, (-9, 9), strict=True):
        for number in itertools.islice(ids, 6000 // (prompt + answer)):
            sent[number] = request(number, prompt, answer, tenant=tenant, priority=priority)
            engine.add(sent[number])
    tokens, started = Counter(), set()
    while tokens.total() < 6000:
        for output in engine.step().outputs:
            each = sent[output.request_id]
            tokens[each.tenant] += 1 if each.id in started else len(each.prompt_ids)
            started.add(each.id)
    assert abs(tokens["a"] - tokens["b"]) < 400
    assert engine.status().preemptions < len(started) / 5


def test_priority_orders_a_tenants_requests_and_chooses_the_one_to_preempt():
    engine, _ = make_engine(max_batch_size=1)
    for number, priority in enumerate([0, 3, -1, 0]):
        engine.add(request(number, 4, 2, priority=priority))
    assert [output.request_id for output in drain(engine) if output.finish_reason] == [2, 0, 3, 1]

    engine, _ = make_engine(max_batch_total_tokens=128)
    engine.add(request(0, 20, 70, priority=1))
    run(engine, 2)
    engine.add(request(1, 20, 70, first=2))
    assert [output.request_id for output in drain(engine) if output.finish_reason] == [1, 0]


@settings(max_examples=60)
@given(
    depth=st.integers(1, 3),
    pool=st.integers(96, 300),
    prefill=st.integers(8, 96),
    rows=st.integers(1, 5),
    speculate=st.sampled_from([0, 0, 3]),
    windows=st.sampled_from([(None,), (None, 33)]),
    traffic=st.lists(
        st.tuples(requests(), st.sampled_from("aabc"), st.integers(0, 1), st.integers(0, 6)),
        min_size=4,
        max_size=16,
    ),
)
def test_sharing_changes_no_answer_and_loses_no_block(
    depth, pool, prefill, rows, speculate, windows, traffic
):
    limits = {"max_batch_total_tokens": pool, "max_batch_prefill_tokens": prefill, "max_batch_size": rows}
    engine, _ = make_engine(depth=depth, windows=windows, speculate=speculate, **limits)
    sent, outputs = [], []
    for fields, tenant, priority, steps in traffic:
        sent.append(Request(id=len(sent), tenant=tenant, priority=priority, **fields))
        engine.add(sent[-1])
        outputs += run(engine, steps)
    assert_right_answers(sent, outputs + drain(engine))
    assert all(pool.num_free == pool.size for pool in engine.kv_cache.pools)
    assert engine.status().preemptions <= 3 * len(sent)


def test_the_queue_interleaves_tenants_by_their_prompts_and_forgets_an_idle_one():
    queue = RequestQueue()
    for number, (tenant, length) in enumerate([("a", 30), ("a", 30), ("b", 20), ("b", 20), ("b", 20)]):
        queue.add(SimpleNamespace(request=request(number, length, tenant=tenant)))
    assert [item.request.id for item in queue] == [0, 2, 3, 1, 4]
    queue.charge("a", 1000)
    assert queue.peek().request.id == 2
    again = [queue.remove(0), queue.remove(1), queue.remove(1)][0]
    queue.add(again)
    assert [item.request.id for item in queue] == [2, 0, 3, 4]
