"""Engines that die, hang or keep failing, under the real launcher and router."""

import re
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import psutil
import pytest

from fake_executor import expected_answer
from faulty_engine import AT_START, CRASH, HANG, ON_HOST, SLOW, SPIN, launch_faulty
from harness import SMALL_LIMITS, assert_all_end, launch, local_only
from tgi_server.protocol.messages import Request

pytestmark = [pytest.mark.servers, local_only]

QUICK_WATCHDOG = ("--engine-stall-timeout", "2")
LENGTH = 300


def begin_stream(server, *prompt):
    """Starts a stream. Returns a function that reads the rest, and says whether it was right."""
    events = server.stream(",".join(map(str, prompt)), max_new_tokens=LENGTH, ignore_eos=True)
    first = list(islice(events, 3))
    wanted = expected_answer(Request(id=0, prompt_ids=prompt, max_new_tokens=LENGTH, ignore_eos=True))
    return lambda: [event["token"]["id"] for event in (*first, *events)] == wanted


def status(server, route):
    return server.http.get(route).status_code


def post(server, token):
    return server.http.post("/generate", json={"inputs": f"{token},1", "parameters": {"max_new_tokens": 9}})


def test_streams_outlast_a_killed_engine_even_during_a_drain():
    with launch_faulty() as server:
        streams = [begin_stream(server, SLOW, 1), begin_stream(server, SLOW, 2)]
        server.engine().kill()
        server.wait_until(lambda: status(server, "/ready") == 503)
        assert status(server, "/live") == 200
        assert server.metric("tgi_queue_size") == 2
        assert "restarting" in post(server, 1).json()["error"]
        server.wait_until(server.is_ready)
        assert server.metric("tgi_engine_restarts_total") == 1
        server.process.terminate()
        server.engine().kill()
        assert [is_right() for is_right in streams] == [True, True]
        assert server.process.wait(30) == 0
        assert server.log().count("Connected") == 1


@pytest.mark.parametrize(
    "is_idle", [False, pytest.param(True, marks=pytest.mark.release)], ids=["busy", "idle"]
)
def test_a_frozen_engine_fails_the_liveness_probe_and_is_replaced(is_idle):
    with launch_faulty(*QUICK_WATCHDOG) as server:
        stream = None if is_idle else begin_stream(server, SLOW, 1)
        (frozen := server.engine()).suspend()
        server.wait_until(lambda: status(server, "/live") == 503)
        assert status(server, "/v2/health/live") == status(server, "/ready") == 503
        server.wait_until(server.is_ready)
        assert status(server, "/live") == 200
        assert frozen.is_running() is False
        assert (stream or begin_stream(server, 1))()


@pytest.mark.release
@pytest.mark.parametrize("fault", [CRASH, HANG])
def test_a_request_that_keeps_killing_the_engine_fails_alone(fault):
    with launch_faulty(*QUICK_WATCHDOG) as server:
        streams = [begin_stream(server, SLOW, 1), begin_stream(server, SLOW, 2)]
        for _ in range(2):  # the second try reaches no engine
            reply = post(server, fault)
            assert reply.status_code == 424
            assert "keeps crashing" in reply.text
            server.wait_until(server.is_ready)
            assert server.metric("tgi_engine_restarts_total") == 4
        assert [is_right() for is_right in streams] == [True, True]
        assert re.findall(r"Restarting the engine in (\d+) s", server.log()) == ["0", "1", "2", "4"]
        assert "in inject_fault" in server.log()  # where it was


def seconds_until_found(server):
    """Returns the watchdog's own count of seconds, which a slow host does not lengthen."""
    server.wait_until(lambda: "has stalled" in server.log())
    return int(re.search(r"made no progress for (\d+) s", server.log())[1])


@pytest.mark.parametrize(
    ("variables", "timeouts"),
    [pytest.param({}, 1, id="card"), pytest.param({ON_HOST: "1"}, 10, id="cpu", marks=pytest.mark.release)],
)
def test_a_step_that_spins_is_a_stall_after_one_timeout_on_a_card_and_ten_on_the_cpu(variables, timeouts):
    with (
        launch_faulty(*QUICK_WATCHDOG, "--warmup", "full", env=variables) as server,
        ThreadPoolExecutor() as pool,
    ):
        pool.submit(post, server, SPIN)
        try:
            assert seconds_until_found(server) // 2 == timeouts
        finally:
            server.process.kill()


def test_a_suspended_engine_is_found_after_one_timeout_even_while_it_reloads():
    with launch_faulty(*QUICK_WATCHDOG) as server:
        server.engine().kill()
        server.wait_until(lambda: "Restarting the engine" in server.log() and server.children())
        server.engine().suspend()
        assert seconds_until_found(server) // 2 == 1


@pytest.mark.release
def test_an_engine_suspended_while_it_trains_is_found_after_one_timeout(tmp_path):
    from small_models import save_model

    model = save_model(tmp_path / "model", vocab_size=50257)
    flags = (
        *SMALL_LIMITS,
        "--adapter-dir",
        str(tmp_path / "jobs"),
        "--fine-tuning",
        "--engine-stall-timeout",
        "4",
    )
    with launch(model, *flags, "--max-training-tokens", "64") as server:
        data = b'{"prompt": "Monday,", "completion": " Tuesday"}\n' * 100
        file = server.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": data}).json()
        body = {"model": "tgi", "training_file": file["id"], "hyperparameters": {"n_epochs": 50}}
        job = server.http.post("/v1/fine_tuning/jobs", json=body).json()
        server.wait_until(
            lambda: "train_loss" in server.http.get(f"/v1/fine_tuning/jobs/{job['id']}/events").text
        )
        server.engine().suspend()
        assert seconds_until_found(server) // 4 == 1
        server.wait_until(lambda: "is back" in server.log())


@pytest.mark.release
def test_a_long_reload_is_no_stall_and_restarts_have_a_limit(tmp_path):
    fault, flags = tmp_path / "fault", (*QUICK_WATCHDOG, "--max-engine-restarts", "2")
    with launch_faulty(*flags, env={AT_START: str(fault)}) as server, ThreadPoolExecutor() as pool:
        fault.write_text(str(HANG))
        server.engine().kill()
        server.wait_until(lambda: not server.is_ready())
        liveness = set()
        server.wait_until(lambda: liveness.add(status(server, "/live")) or server.is_ready())
        assert liveness == {200}

        fault.write_text(str(CRASH))
        reply = pool.submit(post, server, CRASH)
        assert server.process.wait(60) == 1
        assert reply.result().status_code == 424
        assert "engine has stopped" in reply.result().text
        assert "Giving up after 2 restarts" in server.log()


@pytest.mark.parametrize("victim", ["launcher", "router"])
def test_nothing_outlives_a_killed_launcher_or_router(victim):
    with launch_faulty() as server:
        processes = psutil.Process(server.process.pid).children(recursive=True)
        folder = server.engine_socket.resolve().parent
        assert folder.stat().st_mode & 0o777 == 0o700
        assert server.engine().net_connections("inet") == []
        server.engine().suspend()  # so that it cannot leave by itself
        (server.process if victim == "launcher" else server.router()).send_signal(signal.SIGKILL)
        assert server.process.wait(30) != 0
        assert_all_end(processes)
        assert not folder.exists()
        assert not server.engine_socket.is_symlink()
