"""Probes, metrics, overload and clients that leave, on a server that runs one request at a time."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager

import pytest

from fake_model import SLOW_STEP_SECONDS
from in_process_server import serve
from references import SMOLLM
from schemas.replies import body, refusal
from server_client import SMALL_LIMITS

LONG = {"inputs": "Monday, Tuesday, Wednesday,", "parameters": {"max_new_tokens": 240, "ignore_eos": True}}
SHORT = {"inputs": "Monday, Tuesday, Wednesday,", "parameters": {"max_new_tokens": 2}}
GAUGES = ("tgi_queue_size", "tgi_batch_current_size", "tgi_batch_current_max_tokens", "tgi_kv_cache_usage")


@pytest.fixture(scope="module")
def fresh_server():
    """Yields the server, and its answers before any generation."""
    flags = ("--max-batch-size", "1", "--max-concurrent-requests", "2")
    with serve(SMOLLM, *SMALL_LIMITS, *flags) as server:
        server.executor.step_seconds = SLOW_STEP_SECONDS
        routes = ("/", "/health", "/ping", "/ready", "/live", "/metrics")
        yield server, {route: server.http.get(route) for route in routes}


@pytest.fixture
def server(fresh_server):
    server, _ = fresh_server
    yield server
    wait_for_idle(server)
    assert body(server.http.post("/generate", json=SHORT))["generated_text"] == " Thursday,"
    assert "Traceback" not in server.log()


def wait_for(server, name, value, **labels):
    deadline = time.monotonic() + 60
    while server.metric(name, **labels) != value:
        assert time.monotonic() < deadline, f"{name} stayed at {server.metric(name, **labels)}, not {value}"
        time.sleep(0.02)


def wait_for_idle(server):
    for gauge in GAUGES:
        wait_for(server, gauge, 0)


def steps(server):
    return sum(server.metric("tgi_batch_inference_count", method=method) for method in ("prefill", "decode"))


@contextmanager
def open_request(server, route):
    """Sends a long request, whose client reads nothing and hangs up when the block ends."""
    data = json.dumps(LONG)
    head = f"POST {route} HTTP/1.1\r\nHost: test\r\nContent-Type: application/json\r\n"
    with socket.create_connection((server.http.base_url.host, server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: {len(data)}\r\n\r\n{data}".encode())
        yield


def test_probes_and_metrics_answer_before_any_generation(fresh_server):
    server, answers = fresh_server
    assert {response.status_code for response in answers.values()} == {200}
    lines = answers["/metrics"].text.splitlines()
    assert {"tgi_queue_size 0.0", "tgi_request_count 0.0"} <= set(lines)
    assert server.log().count("Connected") == 1


def test_metrics_count_each_prompt_once(server):
    increases = {
        "tgi_request_count": 3,
        "tgi_request_success": 2,
        "tgi_request_input_length_sum": 12,
        "tgi_request_generated_tokens_sum": 6,
        "tgi_request_duration_count": 2,
        "tgi_request_time_to_first_token_count": 2,
    }
    before = {name: server.metric(name) for name in increases}
    refused = server.metric("tgi_request_failure", err="validation")
    request = {"prompt": [SHORT["inputs"]] * 2, "max_tokens": 3, "temperature": 0}
    body(server.http.post("/v1/completions", json=request))
    refusal(server.http.post("/generate", json={"inputs": ""}))
    assert {name: server.metric(name) - before[name] for name in increases} == increases
    assert server.metric("tgi_request_failure", err="validation") == refused + 1


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
def test_the_work_stops_when_the_client_leaves(server, route):
    dropped = server.metric("tgi_request_failure", err="dropped")
    with open_request(server, route):
        wait_for(server, "tgi_batch_current_size", 1)
        before = steps(server)
    wait_for_idle(server)
    assert steps(server) - before < 30
    assert server.metric("tgi_request_failure", err="dropped") == dropped + 1


@pytest.mark.parametrize("route", ["/generate", "/generate_stream"])
def test_a_queued_request_leaves_the_queue_with_its_client(server, route):
    started = server.metric("tgi_request_time_to_first_token_count")
    with open_request(server, "/generate"):
        wait_for(server, "tgi_request_time_to_first_token_count", started + 1)
        with open_request(server, route):
            wait_for(server, "tgi_queue_size", 1)
        wait_for(server, "tgi_queue_size", 0)
        assert server.metric("tgi_batch_current_size") == 1
        assert server.metric("tgi_request_time_to_first_token_count") == started + 1


def test_a_stop_string_stops_the_engine_too(server):
    before = steps(server)
    request = LONG | {"parameters": LONG["parameters"] | {"stop": ["Friday"]}}
    assert body(server.http.post("/generate", json=request))["generated_text"] == " Thursday, Friday"
    wait_for_idle(server)
    assert steps(server) - before < 30


def test_the_excess_gets_429_and_the_probes_stay_up(server):
    request = LONG | {"parameters": LONG["parameters"] | {"max_new_tokens": 40}}
    with ThreadPoolExecutor(10) as pool:
        routes = ["/generate", "/generate_stream"] * 5
        futures = [pool.submit(server.http.post, route, json=request) for route in routes]
        for _ in as_completed(futures):
            assert [server.http.get(probe).status_code for probe in ("/health", "/live")] == [200, 200]
    responses = [future.result() for future in futures]
    assert sorted(response.status_code for response in responses) == [200] * 2 + [429] * 8
    assert {r.json()["error_type"] for r in responses if r.status_code == 429} == {"overloaded"}
