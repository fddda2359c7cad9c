"""The number of draft tokens follows the acceptance and the load. The steps' times here are made up."""

import random
from collections import Counter

import pytest

from fake_executor import drain, expected_answer, make_engine, request
from tgi_server.engine.speculation.count import AdaptiveCount
from tgi_server.engine.step import PLACEHOLDER

PLAIN_SECONDS = 0.02


def simulate(counts, steps, acceptance, draft_cost, reading_seconds=0):
    """Returns the count of each step, and the speed over that of plain decoding."""
    chance, history, tokens, total = random.Random(0), [], 0, 0
    for _ in range(steps):
        count = counts.count
        accepted = next((at for at in range(count) if chance.random() > acceptance), count)
        reading = reading_seconds * (count > 0 and not any(history[-1:]))
        seconds = PLAIN_SECONDS * (1 + count * draft_cost) * chance.uniform(0.97, 1.03) + reading
        counts.record(count, seconds, [accepted], has_drafts=count > 0, is_catching_up=reading > 0)
        history.append(count)
        tokens, total = tokens + 1 + accepted, total + seconds
    return history, tokens * PLAIN_SECONDS / total


@pytest.mark.parametrize(
    ("acceptance", "draft_cost", "usual"), [(0.95, 0.05, {6}), (0.6, 0.2, {1, 2, 3}), (0.3, 0.6, {0})]
)
def test_the_count_starts_at_the_maximum_and_settles_near_the_fastest(acceptance, draft_cost, usual):
    history, speed = simulate(AdaptiveCount(6), 20_000, acceptance, draft_cost)
    best = max(sum(acceptance**at for at in range(n + 1)) / (1 + n * draft_cost) for n in range(7))
    assert history[0] == 6
    assert Counter(history).most_common(1)[0][0] in usual
    assert speed > 0.93 * best


@pytest.mark.parametrize("reading_seconds", [0, 5])
def test_useless_drafts_are_tried_now_and_then_and_cost_under_five_percent(reading_seconds):
    history, speed = simulate(AdaptiveCount(4), 100_000, 0, 0.5, reading_seconds)
    assert any(history[50_000:])
    assert speed > 0.95


def test_drafting_resumes_when_it_pays_again():
    counts = AdaptiveCount(4)
    assert simulate(counts, 1000, 0, 0.1)[0].count(0) > 900
    assert simulate(counts, 3000, 0.95, 0.1)[0][-1000:].count(4) > 900


def test_drafting_stops_if_reading_prompts_takes_more_than_it_saves():
    assert simulate(AdaptiveCount(4), 200_000, 0.9, 0.1, reading_seconds=20)[1] > 0.95


def test_steps_overlap_again_while_the_count_is_none():
    engine, executor = make_engine(depth=2, speculate=3, max_total_tokens=256)
    executor.seconds = lambda step: len(step.chunks) ** 2
    engine.add(sent := request(0, 4, 250))
    assert [output.token.id for output in drain(engine)] == expected_answer(sent)
    assert engine.status().accepted_draft_tokens
    last = [chunk.token_ids for step in executor.steps[-50:] for chunk in step.chunks]
    assert last == [(PLACEHOLDER,)] * 50


@pytest.mark.parametrize(("requests", "count"), [(1, 5), (8, 5), (16, 3), (32, 1), (33, 0)])
def test_a_larger_batch_has_fewer_drafts(requests, count):
    engine, executor = make_engine(speculate=5, max_batch_size=64)
    for number in range(requests):
        engine.add(request(number, 4, 8, first=number + 1))
    drain(engine)
    assert next(step for step in executor.steps if step.bucket.kind == "decode").draft_count == count
