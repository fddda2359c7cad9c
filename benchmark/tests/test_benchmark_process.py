import socket
import sys
import time

import psutil
import pytest

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.process import start_process, wait_until_idle


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_an_early_exit_is_reported_with_the_last_line_of_the_log():
    script = "import os; print('loading', flush=True); exit('threads: ' + os.environ['OMP_NUM_THREADS'])"
    with socket.socket() as not_listening, start_process([sys.executable, "-c", script], threads=3) as server:
        not_listening.bind(("127.0.0.1", 0))
        with pytest.raises(BenchmarkError, match=r"status 1 before it was ready: threads: 3$"):
            server.wait_until_ready(not_listening.getsockname()[1], "/ready")


def test_stopping_also_ends_the_workers():
    with start_process(["sh", "-c", "sleep 600 & wait"], threads=1) as server:
        (worker,) = wait_for(psutil.Process(server.process.pid).children)
    assert server.process.returncode is not None
    assert wait_for(lambda: has_ended(worker))


def test_the_wait_for_an_idle_server_outlasts_a_busy_worker(tmp_path):
    script = "import sys, time\nwhile time.process_time() < 2: pass\nopen(sys.argv[1], 'w'); time.sleep(99)"
    command = ["sh", "-c", '"$@" & wait', "sh", sys.executable, "-c", script, str(tmp_path / "done")]
    with start_process(command, threads=1) as server:
        wait_for(psutil.Process(server.process.pid).children)
        wait_until_idle(server.process.pid)
        assert (tmp_path / "done").exists()


def test_a_missing_program_is_named(tmp_path):
    with (
        pytest.raises(BenchmarkError, match=r"Cannot run .*absent"),
        start_process([str(tmp_path / "absent")], 1),
    ):
        pass
