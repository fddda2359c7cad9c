"""Tests how long training may keep requests waiting, on a simulated clock."""

import math

import pytest

from fake_executor import make_engine, request
from tgi_server.engine.training import Deferral
from tgi_server.protocol.messages import StepReport


def make_deferral(max_wait=1.0, max_pause=0.1):
    engine, _ = make_engine(max_batch_prefill_tokens=32)
    deferral = Deferral(engine.scheduler, max_wait, max_pause)
    deferral.record_step(StepReport(kind="prefill", requests=1, seconds=0.2), 32, now=1)
    deferral.record_step(StepReport(kind="decode", requests=1, seconds=0.01), 32, now=10)
    return engine, deferral


def test_requests_gather_until_the_one_with_the_least_time_must_start():
    engine, deferral = make_deferral()
    assert deferral.slack(10) == math.inf
    engine.add(request(0, 40), arrived_at=10)
    assert deferral.slack(10.2) == pytest.approx(0.7)
    engine.add(request(1, 40), arrived_at=10.1)  # a whole step lies before it
    assert deferral.slack(10.2) == pytest.approx(0.8 - 1.3 * 0.21)
    engine.add(request(2, 60), arrived_at=10.2)  # and a fourth could not start in time
    assert deferral.slack(10.2) < 0


def test_running_streams_keep_their_pace_and_newcomers_join_them():
    engine, deferral = make_deferral()
    engine.add(request(0, 40))
    engine.step()
    assert deferral.slack(10) < 0  # half of its prompt has been prefilled
    engine.step()
    assert deferral.slack(10.02) == pytest.approx(0.09 - 1.3 * 0.01 - 0.02)
    engine.add(request(1, 4), arrived_at=10)
    assert deferral.slack(10.02) < 0


def test_a_bound_of_zero_leaves_training_only_the_idle_time():
    engine, deferral = make_deferral(0, 0)
    assert deferral.slack(10) == math.inf
    engine.add(request(0, 4), arrived_at=10)
    while engine.has_work:
        assert deferral.slack(10) <= 0
        engine.step()
