"""How long training may go on, on a clock of the test's own."""

import math

import pytest

from fake_executor import make_engine, request
from tgi_server.protocol.messages import StepReport
from tgi_server.training.deferral import Deferral


def deferring(bound=1.0, pause=0.1):
    engine, _ = make_engine(max_batch_prefill_tokens=32)
    deferral = Deferral(engine.scheduler, bound, pause)
    deferral.note_step(StepReport(kind="prefill", requests=1, seconds=0.2), 32, now=1)
    deferral.note_step(StepReport(kind="decode", requests=1, seconds=0.01), 32, now=10)
    return engine, deferral


def test_requests_gather_until_the_one_with_the_least_time_must_start():
    engine, deferral = deferring()
    assert deferral.slack(10) == math.inf
    engine.add(request(0, 40), arrived_at=10)
    assert deferral.slack(10.2) == pytest.approx(0.7)
    engine.add(request(1, 40), arrived_at=10.1)  # a whole step lies before it
    assert deferral.slack(10.2) == pytest.approx(0.8 - 1.3 * 0.21)
    engine.add(request(2, 60), arrived_at=10.2)  # and a fourth could not start in time
    assert deferral.slack(10.2) < 0


def test_running_streams_keep_their_pace_and_newcomers_join_them():
    engine, deferral = deferring()
    engine.add(request(0, 40))
    engine.step()
    assert deferral.slack(10) < 0  # its prompt is half read
    engine.step()
    assert deferral.slack(10.02) == pytest.approx(0.09 - 1.3 * 0.01 - 0.02)
    engine.add(request(1, 4), arrived_at=10)
    assert deferral.slack(10.02) < 0


def test_a_bound_of_zero_leaves_training_only_the_idle_time():
    engine, deferral = deferring(0, 0)
    assert deferral.slack(10) == math.inf
    engine.add(request(0, 4), arrived_at=10)
    while engine.has_work:
        assert deferral.slack(10) <= 0
        engine.step()
