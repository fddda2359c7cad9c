"""Each request's id and its line in the log, and the throughput line."""

import json
import logging
import os
import re
import socket
import time

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fake_model import SLOW_STEP_SECONDS
from in_process_server import serve, serve_real_model
from references import SMOLLM
from server_client import SMALL_LIMITS
from tgi_server.config.config import Config
from tgi_server.config.logs import _Formatter, _Handler, hide_in_logs, with_fields
from tgi_server.entrypoints.http.address import describe_address
from tgi_server.entrypoints.http.tgi import routes
from tgi_server.frontend import throughput_log

KEY, TEXT = "the-key-of-the-log-test", "Monday, Tuesday, Wednesday,"
SHORT = {"inputs": TEXT, "parameters": {"max_new_tokens": 3}}
LONG = {"inputs": TEXT, "parameters": {"max_new_tokens": 240, "ignore_eos": True}}


class Lines(logging.Handler):
    """Keeps what the log would show at its default level, as text and as JSON."""

    def __init__(self):
        super().__init__(logging.INFO)
        self.text, self.fields = [], []

    def emit(self, record):
        self.text.append(_Formatter(json_output=False).format(record))
        line = json.loads(_Formatter(json_output=True).format(record))
        self.fields.append(line["fields"] | {"level": line["level"]})

    def of(self, request_id):
        return [each for each in self.fields if each.get("request_id") == request_id]


@pytest.fixture(scope="module")
def server():
    flags = ("--api-key", KEY, "--max-concurrent-requests", "1", "--payload-limit", "9999")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(throughput_log, "INTERVAL_SECONDS", 0.05)
        with serve(SMOLLM, *SMALL_LIMITS, *flags) as server:
            hide_in_logs(KEY)
            server.http.headers["authorization"] = f"Bearer {KEY}"
            yield server


@pytest.fixture
def lines(server):
    logging.root.addHandler(handler := Lines())
    yield handler
    logging.root.removeHandler(handler)
    server.executor.step_seconds = 0
    assert not re.search(f"{KEY}|Monday|Thursday", "".join(handler.text))


def line_of(server, lines, reply):
    request_id = reply if isinstance(reply, str) else reply.headers["x-request-id"]
    server.wait_until(lambda: lines.of(request_id), 30)
    [line] = lines.of(request_id)
    return line


@pytest.mark.parametrize("stream", [False, True])
def test_a_line_has_the_counts_that_the_client_got(server, lines, stream):
    body = {"prompt": TEXT * 4, "max_tokens": 3, "temperature": 0, "model": "anything"}
    body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    reply = server.http.post("/v1/completions?Monday", json=body, headers={"x-request-id": "Root=1 a"})
    usage = json.loads(reply.text.split("data: ")[-2] if stream else reply.text)["usage"]
    line = line_of(server, lines, reply)
    expected = {
        "request_id": "Root=1 a",
        "route": "/v1/completions",
        "key": "default",
        "model": SMOLLM,
        "status": 200,
        "prompt_tokens": usage["prompt_tokens"],
        "cached_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "generated_tokens": 3,
        "finish_reason": "length",
    }
    assert line.items() >= expected.items()
    assert line["queue_ms"] <= line["first_token_ms"] <= line["total_ms"]
    assert "Request: request_id=Root%3D1%20a method=POST route=/v1/completions key=default " in "".join(
        lines.text
    )


@pytest.mark.parametrize(
    ("route", "request_", "status", "error"),
    [
        ("/generate", {"json": SHORT, "headers": {"authorization": "Bearer Monday"}}, 401, "unauthorized"),
        ("/v2/chat", {"json": SHORT}, 404, "route"),
        ("/info", {}, 405, "route"),
        ("/generate", {"json": {"inputs": TEXT * 999}}, 413, "validation"),
        ("/generate_stream", {"json": SHORT | {"parameters": {"top_k": TEXT}}}, 422, "validation"),
        ("/v1/messages", {"json": {"messages": TEXT}}, 400, "validation"),
    ],
)
def test_a_refusal_has_a_line_and_an_id(server, lines, route, request_, status, error):
    reply = server.http.post(route, **request_)
    line = line_of(server, lines, reply)
    assert (reply.status_code, line["status"], line["error"], line["route"]) == (status, status, error, route)
    assert ("key" in line) == (status not in (401, 404, 405))


def test_overload_and_a_client_that_leaves_have_their_lines(server, lines):
    server.executor.step_seconds = SLOW_STEP_SECONDS
    with server.http.stream("POST", "/generate_stream", json=LONG) as stream:
        next(events := stream.iter_lines())
        refused = line_of(server, lines, server.http.post("/generate", json=SHORT))
        events.close()
    assert (refused["status"], refused["error"]) == (429, "overloaded")
    left = line_of(server, lines, stream)
    assert (left["status"], left["error"]) == (200, "disconnected")
    assert 0 < left["generated_tokens"] < 240
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/generate", json=LONG, headers={"x-request-id": "gone"}, timeout=0.1)
    assert line_of(server, lines, "gone").items() >= {"status": 499, "error": "disconnected"}.items()


def test_a_failure_inside_a_stream_and_a_crash_are_warnings(server, lines, monkeypatch):
    def fail_real_steps(step):
        if step.chunks:
            raise RuntimeError("the device has failed")

    server.executor.step_seconds = SLOW_STEP_SECONDS
    with server.http.stream("POST", "/generate_stream", json=LONG) as stream:
        next(events := stream.iter_lines())
        with monkeypatch.context() as patch:
            patch.setattr(server.executor, "fault", fail_real_steps)
            assert "error" in "".join(events)
    expected = {"status": 200, "error": "generation", "level": "WARNING"}
    assert line_of(server, lines, stream).items() >= expected.items()
    monkeypatch.setattr(routes, "service_of", None)
    crashed = httpx.post(f"{server.url}/generate", json=SHORT, headers=server.http.headers)
    expected = {"status": 500, "error": "internal", "level": "WARNING"}
    assert line_of(server, lines, crashed).items() >= expected.items()


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"Monday\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nx: " + b"a" * 2**16 + b"\r\n\r\n", 431),
        (
            b"POST /generate HTTP/1.1\r\nauthorization: Bearer %b\r\ncontent-type: application/json\r\n"
            b"transfer-encoding: chunked\r\n\r\nzz\r\n" % KEY.encode(),
            400,
        ),
    ],
    ids=["no HTTP", "a large head", "a broken body"],
)
def test_what_the_http_parser_refuses_has_one_line(server, lines, data, status):
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(data)
        request_id = re.search(r"x-request-id: (\w+)", connection.recv(4096).decode())[1]
    assert line_of(server, lines, request_id)["status"] == status


def test_probes_have_an_id_that_a_page_can_read_but_no_line(server, lines):
    for route in ("/", "/health", "/ready", "/live", "/ping", "/metrics"):
        reply = server.http.get(route, headers={"origin": "https://app.example"})
        assert "x-request-id" in reply.headers
        assert "x-request-id" in reply.headers["access-control-expose-headers"]
    line_of(server, lines, server.http.get("/info"))
    assert [each["route"] for each in lines.fields if "route" in each] == ["/info"]


def test_a_client_cannot_forge_a_line_or_leak_a_key(server, lines):
    path = f"/%0A%1B[2J%20status=200/Connected/<onnected/{'a' * 200}{KEY}"
    reply = server.http.get(path, headers={"x-request-id": "a" * 257})
    assert len(reply.headers["x-request-id"]) == 32
    line_of(server, lines, reply)
    [text] = [each for each in lines.text if "Request:" in each]
    assert text.isprintable()
    assert re.findall(r"status=\d+|Connected|the-key", text) == ["status=404"]


@settings(derandomize=True)
@given(st.text(st.characters(codec=None)))
def test_any_value_stays_one_field_of_one_line(value):
    record = logging.makeLogRecord({"name": "a", "msg": "Request", **with_fields({"a": value, "b": 1})})
    assert re.fullmatch(r"a=[!-<>-~]* b=1", _Formatter(False).format(record).partition("Request: ")[2])


def test_throughput_is_logged_under_load_and_not_when_idle(server, lines):
    def reports():
        return [each for each in lines.fields if "running" in each]

    server.executor.step_seconds = SLOW_STEP_SECONDS
    with server.http.stream("POST", "/generate_stream", json=LONG):
        server.wait_until(
            lambda: any(each["running"] and each["generated_tokens_per_second"] for each in reports())
        )
    server.wait_until(lambda: not server.metric("tgi_batch_current_size"))

    def stays_silent():
        count = len(reports())
        time.sleep(5 * throughput_log.INTERVAL_SECONDS)
        return len(reports()) == count

    server.wait_until(stays_silent, 30)


def test_the_ready_line_has_a_url_that_a_client_can_open(server):
    on_ipv6 = Config.from_settings(model_id="m", hostname="::1", port=81)
    assert describe_address(on_ipv6) == "http://[::1]:81"
    assert re.search(rf"Connected: serving {SMOLLM} at http://127\.0\.0\.1:3000 ", server.log())


def test_a_log_that_nobody_reads_loses_lines_and_says_so_but_never_blocks():
    source, sink = os.pipe()
    os.set_blocking(sink, False)  # a write that would block fails instead
    record = logging.makeLogRecord({"msg": "a" * 300, **with_fields({"a": 1})})
    with open(source, "rb", buffering=0) as reader, open(sink, "w") as stream:
        handler = _Handler(stream)
        for _ in range(5000):
            handler.handle(record)
        kept = reader.read(2**22).count(b"\n")
        handler.handle(record)
        assert reader.read(2**22).decode().startswith(f"{5000 - kept} lines were dropped")


@pytest.mark.release
def test_an_embedding_has_its_keys_name_its_model_and_its_tokens(tmp_path, lines):
    model, keys = "sentence-transformers/all-MiniLM-L6-v2", tmp_path / "keys.yaml"
    keys.write_text(f'search: {{keys: ["{KEY}"]}}')
    with serve_real_model(model, "--api-keys-file", str(keys), "--warmup", "off") as embedder:
        reply = embedder.http.post("/v1/embeddings", json={"input": [TEXT] * 2}, headers={"x-api-key": KEY})
        line = line_of(embedder, lines, reply)
        embedder.wait_until(lambda: any(each.get("pooling_tokens_per_second") for each in lines.fields), 30)
    tokens = reply.json()["usage"]["prompt_tokens"]
    assert (line["key"], line["model"], line["prompt_tokens"]) == ("search", model, tokens)
    assert "generated_tokens" not in line
