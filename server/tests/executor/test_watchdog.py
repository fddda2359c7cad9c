"""Tests the watchdog with a simulated clock, and with real processes that idle or spin."""

import itertools
import subprocess
import sys
from functools import partial

import pytest

from tgi_server.executor.supervision.child_process import cpu_seconds
from tgi_server.executor.supervision.watchdog import Watchdog
from tgi_server.protocol.heartbeat import Heartbeat, Phase

TIMEOUT = 2
COMPILER = """import sys, time
for _ in sys.stdin:
    end = time.process_time() + 0.1
    while time.process_time() < end: pass
    print(flush=True)"""


@pytest.fixture
def idle_process():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        yield partial(cpu_seconds, process.pid)


def make_watchdog(heartbeat, read_cpu_seconds, is_stopped=False):
    return Watchdog(heartbeat, read_cpu_seconds, lambda: is_stopped, TIMEOUT)


def seconds_to_stall(watchdog, each_tick=lambda: None, max_ticks=400):
    for tick in range(1, max_ticks):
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
def test_an_idle_engine_stalls_after_the_timeout_of_its_phase(idle_process, phase, was_ready, seconds):
    assert (
        seconds_to_stall(make_watchdog(Heartbeat(phase=phase, was_ready=was_ready), idle_process)) == seconds
    )


@pytest.mark.parametrize(
    ("phase", "seconds"), [(Phase.SERVING_ON_CARD, 3), (Phase.SERVING, 21), (Phase.COMPILING, 241)]
)
def test_cpu_use_extends_the_timeout_except_while_a_card_runs_a_step(phase, seconds):
    assert seconds_to_stall(make_watchdog(Heartbeat(phase=phase), itertools.count().__next__)) == seconds


@pytest.mark.parametrize("phase", Phase)
def test_a_suspended_rank_stalls_after_one_timeout_in_every_phase(phase):
    assert (
        seconds_to_stall(make_watchdog(Heartbeat(phase=phase), itertools.count().__next__, is_stopped=True))
        == TIMEOUT
    )


def test_heartbeats_and_a_paused_container_are_not_a_stall(idle_process):
    watchdog = make_watchdog(heartbeat := Heartbeat(), idle_process)
    assert seconds_to_stall(watchdog, lambda: heartbeat.beat(Phase.SERVING)) is None
    assert watchdog.check(10_000) is None


def test_the_cpu_use_of_a_child_process_counts_as_progress():
    spin = f"{sys.executable} -c '{COMPILER}'; true"
    with subprocess.Popen(
        spin, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as shell:

        def work():
            shell.stdin.write(b"\n")
            shell.stdout.readline()

        assert (
            seconds_to_stall(
                make_watchdog(Heartbeat(phase=Phase.SERVING), partial(cpu_seconds, shell.pid)), work, 7
            )
            is None
        )
