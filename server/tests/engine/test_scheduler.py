"""The engine over a stand-in for the accelerator."""

from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_executor import (
    EOS,
    drain,
    expected_answer,
    make_engine,
    next_token,
    request,
    requests,
    stops_at_eos,
)
from sample_facts import FLAT, IN_PLACE, devices
from tgi_server.engine.speculation.ngram import NgramIndex
from tgi_server.engine.step import PLACEHOLDER
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Beams, Request, Sampling, ScoredToken


@settings(max_examples=300)
@given(
    device=devices,
    depth=st.integers(1, 3),
    pool=st.integers(96, 400),
    prefill=st.integers(1, 96),
    rows=st.integers(1, 9),
    prefix_caching=st.booleans(),
    speculate=st.sampled_from([0, 0, 1, 5]),
    windows=st.sampled_from([(None,), (None, None), (None, 7), (None, 33)]),
    is_chunked=st.booleans(),
    is_pipeline=st.booleans(),
    actions=st.lists(
        requests() | requests() | st.integers(1, 30) | st.tuples(st.integers(0, 20)), max_size=30
    ),
)
def test_any_traffic_gets_right_answers_on_warm_buckets_and_leaves_the_pool_whole(
    device, depth, pool, prefill, rows, prefix_caching, speculate, windows, is_chunked, is_pipeline, actions
):
    limits = {"max_batch_total_tokens": pool, "max_batch_prefill_tokens": prefill, "max_batch_size": rows}
    limits["pipeline_parallel_size"] = depth if is_pipeline else 1
    engine, _ = make_engine(
        device, depth, windows, is_chunked, prefix_caching=prefix_caching, speculate=speculate, **limits
    )
    sent, cancelled, outputs = [], set(), []
    for action in actions:
        if isinstance(action, dict):
            sent.append(Request(id=len(sent), **action))
            engine.add(sent[-1])
        elif isinstance(action, int):
            outputs += [output for _ in range(action) for output in engine.step().outputs]
            if not engine.warmup.done:
                engine.warmup.warm_next()
        elif sent:
            cancelled.add(action[0] % len(sent))
            engine.cancel(action[0] % len(sent))
    outputs += drain(engine)

    for each in sent:
        own = [output for output in outputs if output.request_id == each.id]
        assert not any(output.error for output in own)
        tokens, expected = [output.token.id for output in own if output.token], expected_answer(each)
        assert tokens == (expected[: len(tokens)] if each.id in cancelled else expected)
        if each.id not in cancelled:
            reason = "eos_token" if expected[-1:] == [EOS] and stops_at_eos(each) else "length"
            assert [output.finish_reason for output in own] == [None] * (len(own) - 1) + [reason]
            scored = range(1, len(each.prompt_ids)) if each.score_prompt and not each.generated_ids else []
            wanted = [ScoredToken(each.prompt_ids[at], next_token(each.prompt_ids[:at])) for at in scored]
            assert list(own[0].prompt_scores) == wanted
    status = engine.status()
    assert all(pool.num_free == pool.size for pool in engine.kv_cache.pools)
    assert (status.running, status.waiting, status.kv_cache_usage) == (0, 0, 0)


@pytest.mark.parametrize("depth", [1, 2])
def test_the_youngest_is_preempted_when_blocks_run_out(depth):
    engine, _ = make_engine(depth=depth, max_batch_total_tokens=128)
    both = [request(0, 20, 70), request(1, 20, 70, first=2)]
    for each in both:
        engine.add(each)
    outputs = drain(engine)
    assert engine.status().preemptions == 1
    assert [output.request_id for output in outputs if output.finish_reason] == [0, 1]
    assert [output.token.id for output in outputs if output.request_id == 1] == expected_answer(both[1])


def test_a_prefix_is_reused_under_its_own_salt_only():
    engine, _ = make_engine()
    hits = []
    for number, salt in enumerate(["", "", "other", "other"]):
        engine.add(request(number, 48, cache_salt=salt))
        drain(engine)
        hits.append(engine.status().prefix_hit_tokens)
    # The last block is computed again, for the logits of its last token.
    assert hits == [0, 32, 32, 64]


def test_shared_blocks_can_outgrow_the_decode_list_and_nobody_starves():
    engine, executor = make_engine(FLAT, max_batch_total_tokens=256)
    engine.add(request(99, 65, 1))
    drain(engine)
    for number in range(5):
        engine.add(request(number, 66, 10))
    drain(engine)
    batches = [
        {chunk.request_id for chunk in step.chunks} for step in executor.steps if step.bucket.kind == "decode"
    ]
    assert max(map(len, batches)) == 3
    turns = [[turn for turn, batch in enumerate(batches) if number in batch] for number in range(5)]
    assert {later - earlier for own in turns for earlier, later in pairwise(own)} == {1, 2}


def steps_beside_a_stream(*prompt_lengths, **settings):
    """Returns each step's bucket kind and chunk lengths, after a stream has got its first token."""
    engine, executor = make_engine(**settings)
    engine.add(request(0, 4, 50))
    engine.step()
    for number, length in enumerate(prompt_lengths, 1):
        engine.add(request(number, length, first=1 + number))
    drain(engine)
    assert engine.status().prefill_tokens == 4 + sum(prompt_lengths)
    return [(step.bucket.kind, *(len(each.token_ids) for each in step.chunks)) for step in executor.steps[1:]]


def test_with_flat_attention_a_long_prompt_takes_turns_with_running_streams():
    steps = steps_beside_a_stream(64, device=FLAT, max_batch_prefill_tokens=16)
    assert steps[:8] == [("decode", 1), ("prefill", 16)] * 4


def test_with_attention_in_place_streams_join_each_prefill_step():
    steps = steps_beside_a_stream(64, max_batch_prefill_tokens=16)
    assert steps[:6] == [*[("prefill", 15, 1)] * 4, ("prefill", 4, 1), ("decode", 1, 1)]


def test_a_prompt_that_fills_a_step_is_not_cut_for_the_streams():
    steps = steps_beside_a_stream(16, 16, max_batch_prefill_tokens=16)
    assert steps[:4] == [("prefill", 16), ("decode", 1, 1), ("prefill", 16), ("decode", 1, 1, 1)]


@pytest.mark.parametrize("device", [FLAT, IN_PLACE])
@pytest.mark.parametrize("delay", range(11))
def test_a_short_prompt_behind_a_long_one_gets_its_first_token_within_two_steps(device, delay):
    engine, _ = make_engine(device, max_batch_prefill_tokens=16)
    engine.add(request(0, 4, 50))
    engine.step()
    engine.add(request(1, 90, 2, first=2))
    engine.add(request(2, 90, 2, first=3))
    for _ in range(delay):
        engine.step()
    engine.add(request(3, 12, first=4))
    assert 3 in [output.request_id for _ in range(2) for output in engine.step().outputs]


def test_a_flood_of_short_prompts_leaves_a_long_one_every_other_prefill_step():
    engine, executor = make_engine(max_batch_prefill_tokens=16)
    engine.add(request(0, 80, 1))
    for number in range(1, 40):
        engine.add(request(number, 16, 1, first=number + 1))
    drain(engine)
    assert [step.chunks[0].request_id for step in executor.steps[:10]] == [1, 0, 2, 0, 3, 0, 4, 0, 5, 0]


def test_long_prompts_keep_their_order_so_that_the_second_finds_the_firsts_blocks():
    engine, _ = make_engine(max_batch_prefill_tokens=32)
    for number in range(2):
        engine.add(request(number, 90, 1))
    drain(engine)
    assert engine.status().prefill_tokens <= 90 + 26


def test_a_sliding_window_gives_its_blocks_back_and_its_last_ones_serve_a_prefix_hit():
    limits = {"max_total_tokens": 250, "max_batch_prefill_tokens": 16, "max_batch_size": 1}
    engine, _ = make_engine(FLAT, windows=(None, 20), **limits)
    full, window = engine.kv_cache.pools
    assert window.size < 10 < full.size
    engine.add(first := request(0, 200, 20))
    answer = [output.token.id for output in drain(engine)]
    assert answer == expected_answer(first)
    engine.add(turn := Request(id=1, prompt_ids=(*first.prompt_ids, *answer, 9), max_new_tokens=9))
    assert [output.token.id for output in drain(engine)] == expected_answer(turn)
    assert engine.status().prefix_hit_tokens == 208
    # The full group still has this prefix, but the window's blocks for it are gone.
    engine.add(early := request(2, 60, 5))
    assert [output.token.id for output in drain(engine)] == expected_answer(early)
    assert (engine.status().prefix_hit_tokens, engine.status().preemptions) == (208, 0)


@pytest.mark.parametrize(("length", "chunks"), [(1100, [1024, 76]), (1900, [1900]), (100, [100])])
def test_a_prompt_is_cut_in_two_where_two_buckets_cost_less_than_one(length, chunks):
    settings = {"max_total_tokens": 2048, "prefill_buckets": ("128", "1024"), "warmup": "full"}
    engine, executor = make_engine(FLAT, **settings)
    engine.add(Request(id=0, prompt_ids=(7,) * length, max_new_tokens=1))
    drain(engine)
    assert [len(step.chunks[0].token_ids) for step in executor.steps] == chunks


def test_the_next_step_is_scheduled_on_placeholders():
    engine, executor = make_engine(depth=2)
    engine.add(request(0, 4, 3))
    drain(engine)
    assert [step.chunks[0].token_ids for step in executor.steps] == [
        (1, 1, 2, 3),
        (PLACEHOLDER,),
        (PLACEHOLDER,),
    ]


@pytest.mark.parametrize(
    "fields", [{"grammar": "quick"}, {"sampling": Sampling(watermark=True)}], ids=["grammar", "watermark"]
)
def test_a_request_that_needs_its_last_token_keeps_its_pace_and_the_overlap_of_steps(fields):
    engine, executor = make_engine(depth=2)
    both = [request(0, 7, 20, **fields), request(1, 4, 20, first=2)]
    for each in both:
        engine.add(each)
    outputs = drain(engine)
    for each in both:
        assert [out.token.id for out in outputs if out.request_id == each.id] == expected_answer(each)
    assert [[chunk.token_ids for chunk in step.chunks] for step in executor.steps[1:]] == [
        [(PLACEHOLDER,), (PLACEHOLDER,)]
    ] * 19


def test_speculation_keeps_a_pipeline_full():
    engine, executor = make_engine(depth=2, pipeline_parallel_size=2, speculate=3)
    crowd = [request(number, 4, 80, first=number + 1) for number in range(4)]
    for each in crowd:
        engine.add(each)
    outputs = [output for _ in range(10) for output in engine.step().outputs]
    assert len(executor.writers) == 1  # besides the step that has just ended
    outputs += drain(engine)
    for each in crowd:
        assert [out.token.id for out in outputs if out.request_id == each.id] == expected_answer(each)
    assert engine.status().accepted_draft_tokens > 0


@settings(max_examples=60)
@given(
    pool=st.integers(96, 200),
    rows=st.integers(1, 6),
    depth=st.integers(1, 2),
    prefix_caching=st.booleans(),
    searches=st.lists(st.tuples(st.integers(1, 50), st.integers(1, 40), st.integers(1, 4)), max_size=3),
)
def test_beams_that_fork_in_a_small_pool_find_what_they_find_alone_in_a_large_one(
    pool, rows, depth, prefix_caching, searches
):
    def hypotheses(engine, requests):
        for each in requests:
            engine.add(each)
        found = {output.request_id: output.hypotheses for output in drain(engine) if output.finish_reason}
        assert (engine.status().kv_cache_usage, engine.request_ids()) == (0, [])
        return {request_id: sorted(each.score for each in own) for request_id, own in found.items()}

    sent = [
        request(number, length, new_tokens, first=number + 1, beams=Beams(width=width))
        for number, (length, new_tokens, width) in enumerate(searches)
    ]
    limits = {"max_batch_total_tokens": pool, "max_batch_size": rows, "prefix_caching": prefix_caching}
    crowded = hypotheses(
        make_engine(depth=depth, windows=(None, 20), **limits)[0], [request(9, 3, 70), *sent]
    )
    assert crowded.pop(9) == []
    assert crowded == {each.id: hypotheses(make_engine()[0], [each])[each.id] for each in sent}


@pytest.mark.parametrize("stages", [2, 3])
def test_a_pipeline_has_a_step_for_each_stage_with_an_even_share_of_the_rows(stages):
    engine, executor = make_engine(depth=stages, pipeline_parallel_size=stages)
    for number in range(6):
        engine.add(request(number, 4, 50, first=number + 1))
    for _ in range(30):
        engine.step()
    assert len(executor.writers) == stages - 1  # besides the one that has just ended
    assert {len(step.chunks) for step in executor.steps[-10:]} == {6 // stages}


@pytest.mark.parametrize("rows", [1, 4])
def test_right_drafts_save_steps_and_wrong_ones_change_nothing(rows):
    engine, executor = make_engine(speculate=3, max_batch_size=rows)
    engine.add(sent := request(0, 4, 90))
    assert [output.token.id for output in drain(engine)] == expected_answer(sent)
    status = engine.status()
    assert 0 < status.accepted_draft_tokens < status.draft_tokens
    assert len(executor.steps) == 90 - status.accepted_draft_tokens


@pytest.mark.parametrize(
    ("text", "draft"),
    [
        ([1], []),
        ([1, 2, 3, 2], []),
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([7, 7, 7], [7, 7, 7]),
        ([1, 2, 1, 2], [1, 2, 1]),
        ([9, 1, 2, 5, 1, 2, 6, 9, 1, 2], [5, 1, 2]),  # the longer match wins over the later
    ],
)
def test_a_draft_continues_the_last_match(text, draft):
    growing = NgramIndex()
    drafts = [growing.continuation(text[:end], 3) for end in range(1, len(text) + 1)]
    assert drafts[-1] == NgramIndex().continuation(text, 3) == draft


def test_a_grammar_that_fails_takes_only_its_own_request():
    engine, _ = make_engine(depth=2)
    engine.add(request(0, 4, grammar="fails"))
    engine.add(request(1, 4))
    failure, *rest = drain(engine)
    assert (failure.request_id, failure.error) == (0, "too complex")
    assert [output.token.id for output in rest] == expected_answer(request(1, 4))


@pytest.mark.parametrize(
    "bad",
    [
        Request(id=0, prompt_ids=(), max_new_tokens=1),
        Request(id=0, prompt_ids=(32000,), max_new_tokens=1),
        Request(id=0, prompt_ids=(1,), max_new_tokens=96),
        Request(id=0, prompt_ids=(1,), max_new_tokens=1, generated_ids=(1,)),
        Request(id=0, prompt_ids=(1,), max_new_tokens=1, sampling=Sampling(bias_ids=(32000,), biases=(1,))),
    ],
)
def test_a_request_that_could_harm_others_is_refused(bad):
    engine, _ = make_engine()
    with pytest.raises(ValidationError):
        engine.add(bad)
    assert not engine.has_work
