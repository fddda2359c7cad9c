"""The host tier on a fake device, where a late or misplaced copy changes an answer."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_executor import drain, expected_answer, make_engine, request
from sample_facts import LLAMA_7B, devices
from tgi_server.protocol.errors import ConfigError
from tgi_server.protocol.messages import Request

BLOCK = 16
BLOCK_BYTES = BLOCK * 2 * LLAMA_7B.cached_values_per_token
SMALL = {"max_batch_total_tokens": 128, "max_batch_prefill_tokens": 16, "max_batch_size": 3}


def offloading(host_blocks=64, *args, **settings):
    return make_engine(*args, kv_offload_size=host_blocks * BLOCK_BYTES, **SMALL | settings)


def answer(engine, *requests):
    """Checks the requests' answers, and returns their cached tokens."""
    for each in requests:
        engine.add(each)
    outputs = drain(engine)
    own = [[output for output in outputs if output.request_id == each.id] for each in requests]
    assert [[output.token.id for output in each] for each in own] == list(map(expected_answer, requests))
    return [each[0].cached_tokens for each in own]


def evicted_history(engine):
    """Returns a request whose five blocks are on the host alone."""
    for first in (1, 2, 3):
        answer(engine, request(first, 81, first=first))
    return request(9, 85, first=1)


def held_on_host(engine):
    """Counts the host blocks that are held for anything but a save that is not yet due."""
    pools = engine.kv_cache.host_pools.values()
    return sum(sum(pool.blocks.ref_counts) - len(pool.unsaved) for pool in pools)


def test_an_evicted_history_comes_back_and_is_not_computed_again():
    engine, _ = offloading()
    later_turn, before = evicted_history(engine), engine.status().prefill_tokens
    assert answer(engine, later_turn) == [80]
    assert (engine.status().prefill_tokens - before, engine.status().host_loaded_blocks) == (5, 5)


def test_without_the_tier_that_history_is_gone():
    engine, _ = make_engine(**SMALL)
    assert answer(engine, evicted_history(engine)) == [0]


def test_a_stream_gets_a_token_after_each_part_of_a_load():
    engine, _ = offloading()
    later_turn = evicted_history(engine)
    engine.add(request(8, 1, 12, first=200))
    engine.add(later_turn)
    progress = []
    while engine.status().host_loaded_blocks < 5:
        tokens = [output.request_id for output in engine.step().outputs].count(8)
        progress.append((engine.status().host_loaded_blocks, tokens))
    assert progress == [(blocks, 1) for blocks in range(6)]


def test_a_block_that_came_back_unchanged_is_not_saved_twice():
    engine, _ = offloading()
    evicted_history(engine)
    saved = []
    for turn in range(3):
        assert [answer(engine, request(turn, 81, first=first)) for first in (1, 2, 3)] == [[80]] * 3
        saved.append(engine.status().host_saved_blocks)
    assert saved[1] == saved[2] <= 15


def test_the_tier_adds_its_blocks_to_the_devices():
    engine, _ = offloading(13)  # less than the three histories' 15 blocks
    evicted_history(engine)
    for turn in range(3):
        assert [answer(engine, request(turn, 81, first=first)) for first in (1, 2, 3)] == [[80]] * 3


def test_another_cache_salt_gets_no_hit_from_the_host():
    engine, _ = offloading()
    evicted_history(engine)
    assert answer(engine, request(9, 85, first=1, cache_salt="other")) == [0]


def test_cancelling_a_request_during_its_load_frees_both_tiers():
    engine, _ = offloading()
    engine.add(later_turn := evicted_history(engine))
    while engine.status().host_loaded_blocks < 2:
        engine.step()
    engine.cancel(later_turn.id)
    assert answer(engine, later_turn) == [80]
    assert (engine.status().kv_cache_usage, held_on_host(engine)) == (0, 0)


@pytest.mark.parametrize("to_host", [True, False])
def test_tokens_whose_copies_fail_are_computed_again(to_host, caplog):
    engine, executor = offloading()
    executor.fails_copies = lambda copies: copies.to_host == to_host
    assert answer(engine, evicted_history(engine)) == [0]
    assert engine.status().host_loaded_blocks == 0
    assert (held_on_host(engine), "could not be copied" in caplog.text) == (0, True)


@given(
    device=devices,
    depth=st.integers(1, 3),
    window=st.sampled_from([None, 10, 30]),
    host_blocks=st.integers(2, 40),
    chance=st.randoms(use_true_random=False),
)
@settings(max_examples=30)
def test_chats_get_their_answers_through_cancellations_and_failed_copies(
    device, depth, window, host_blocks, chance
):
    engine, executor = offloading(
        host_blocks, device, depth, windows=(None, window), max_batch_prefill_tokens=32
    )
    executor.fails_copies = lambda copies: chance.random() < 0.05
    histories = [(first,) * 20 for first in range(1, 7)]
    for turn in range(4):
        chats = [
            Request(id=number, prompt_ids=history, max_new_tokens=9, ignore_eos=True)
            for number, history in enumerate(histories)
        ]
        engine.add(request(99, 40, first=100))
        engine.add(Request(id=98, prompt_ids=chance.choice(histories), max_new_tokens=9))
        for _ in range(chance.randrange(6)):
            engine.step()
        engine.cancel(98)
        answer(engine, *chance.sample(chats, len(chats)))
        histories = [(*each.prompt_ids, *expected_answer(each), *[turn] * 9) for each in chats]
    assert (engine.status().kv_cache_usage, held_on_host(engine)) == (0, 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kv_offload_size": 16}, "is 16 bytes, .* with its unit, such as 16GiB"),
        ({"kv_offload_size": 2**30, "prefix_caching": False}, "holds only the prefix cache"),
    ],
)
def test_a_tier_that_could_hold_nothing_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        make_engine(**settings)
