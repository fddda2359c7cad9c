"""On a clock of the test's own, and with real processes that idle or spin."""

import itertools
import subprocess
import sys
from functools import partial

import pytest

from tgi_server.executor.supervision.child_process import processor_seconds
from tgi_server.executor.supervision.watchdog import Watchdog
from tgi_server.protocol.heartbeat import Heartbeat, Phase

TIMEOUT = 2
COMPILER = """import sys, time
for _ in sys.stdin:
    end = time.process_time() + 0.1
    while time.process_time() < end: pass
    print(flush=True)"""


@pytest.fixture
def idler():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield partial(processor_seconds, process.pid)


def watch(heartbeat, used, is_stopped=False):
    return Watchdog(heartbeat, used, lambda: is_stopped, TIMEOUT)


def seconds_to_stall(watchdog, each_tick=lambda: None, most=400):
    for tick in range(1, most):
        each_tick()
        if watchdog.check(tick) is not None:
            return tick - 1
    return None


@pytest.mark.parametrize(
    ("phase", "was_ready", "seconds"),
    [
        (Phase.SERVING, True, 3),
        (Phase.COMPILING, False, 21),
        (Phase.LOADING, True, 21),
        (Phase.LOADING, False, None),
    ],
)
def test_an_idle_engine_stalls_after_its_phases_allowance(idler, phase, was_ready, seconds):
    assert seconds_to_stall(watch(Heartbeat(phase=phase, was_ready=was_ready), idler)) == seconds


@pytest.mark.parametrize(
    ("phase", "seconds"), [(Phase.SERVING_ON_CARD, 3), (Phase.SERVING, 21), (Phase.COMPILING, 241)]
)
def test_a_busy_processor_excuses_silence_except_while_a_card_runs_a_step(phase, seconds):
    assert seconds_to_stall(watch(Heartbeat(phase=phase), itertools.count().__next__)) == seconds


@pytest.mark.parametrize("phase", Phase)
def test_a_suspended_rank_stalls_after_one_timeout_in_every_phase(phase):
    assert (
        seconds_to_stall(watch(Heartbeat(phase=phase), itertools.count().__next__, is_stopped=True))
        == TIMEOUT
    )


def test_beats_and_a_paused_container_are_no_stall(idler):
    watchdog = watch(heartbeat := Heartbeat(), idler)
    assert seconds_to_stall(watchdog, lambda: heartbeat.beat(Phase.SERVING)) is None
    assert watchdog.check(10_000) is None


def test_a_compiler_at_work_keeps_its_parent_from_stalling():
    spin = f"{sys.executable} -c '{COMPILER}'; true"
    with subprocess.Popen(
        spin, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as shell:

        def work():
            shell.stdin.write(b"\n")
            shell.stdout.readline()

        assert (
            seconds_to_stall(
                watch(Heartbeat(phase=Phase.SERVING), partial(processor_seconds, shell.pid)), work, 7
            )
            is None
        )
