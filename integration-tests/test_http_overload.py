"""Clients that are slow, silent or too many, each of which must cost only itself."""

import contextlib
import json
import socket

import pytest

from faulty_engine import SLOW, launch_faulty
from harness import local_only

pytestmark = local_only

PAYLOAD = 200_000
# Each event repeats it, so that a reply outgrows the kernel's buffers.
NAME = "model" * 4000
LONG_REPLY = {"prompt": [1], "max_tokens": 500, "ignore_eos": True, "stream": True, "n": 2}


@pytest.fixture(scope="module")
def server():
    flags = ("--max-concurrent-requests", "2", "--payload-limit", str(PAYLOAD), "--max-total-tokens", "2048")
    with launch_faulty(*flags, "--client-timeout", "3", "--request-timeout", "3", name=NAME) as server:
        yield server
        assert "Traceback" not in server.log()


@contextlib.contextmanager
def sending(server, data):
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(data)
        yield connection


def head(route, length):
    fields = f"Host: test\r\nContent-Type: application/json\r\nContent-Length: {length}"
    return f"POST {route} HTTP/1.1\r\n{fields}\r\n\r\n".encode()


def read_all(connection):
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while chunk := connection.recv(2**16):
            data += chunk
    return data


def plain(server, **fields):
    return server.http.post("/generate", json={"inputs": "1", "parameters": {"max_new_tokens": 1}, **fields})


def test_a_client_that_never_reads_frees_its_slots_and_is_dropped(server):
    body, done = json.dumps(LONG_REPLY).encode(), server.metric("tgi_request_success")
    with sending(server, head("/v1/completions", len(body)) + body) as connection:
        server.wait_until(lambda: server.metric("tgi_request_success") == done + 2)
        assert plain(server).status_code == 200
        router, address = server.router(), connection.getsockname()
        assert address in [each.raddr for each in router.net_connections()]
        server.wait_until(lambda: address not in [each.raddr for each in router.net_connections()], 30)
        assert b"[DONE]" not in read_all(connection)


def test_a_request_ends_at_its_deadline(server):
    body = {"inputs": str(SLOW), "parameters": {"max_new_tokens": 2000, "ignore_eos": True}}
    events = server.stream(body["inputs"], **body["parameters"])
    next(events)
    reply = server.http.post("/generate", json=body)
    assert reply.status_code == 504
    assert "--request-timeout" in reply.text
    assert list(events)[-1]["error_type"] == "timeout"
    assert server.metric("tgi_request_failure", err="timeout") == 2
    server.wait_until(lambda: server.metric("tgi_load") == 0)


def test_unfinished_uploads_are_bounded_take_no_slot_and_time_out(server):
    upload = head("/generate", PAYLOAD) + b" " * (PAYLOAD - 1)
    with contextlib.ExitStack() as stack:
        stuck = [stack.enter_context(sending(server, data)) for data in (upload, upload, b"POST /gener")]
        server.wait_until(lambda: plain(server, padding=" " * 100_000).status_code == 429)
        assert plain(server).status_code == 200
        assert [read_all(connection)[:12] for connection in stuck] == [b"HTTP/1.1 408"] * 3
    assert plain(server, padding=" " * 100_000).status_code == 200


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"GET /live HTTP/1.1\r\nConnection: close\r\nX: " + b"a" * 60_000 + b"\r\n\r\n", 200),
        (b"GET /live HTTP/1.1\r\nX: " + b"a" * 70_000, 431),
        (b"GET /live HTTP/1.1\r\n" + b"X: aaaaaaaaa\r\n" * 7000 + b"\r\n", 431),
        (b"GET /" + b"a" * 70_000, 431),
        (b"\x16\x03\x01 hello", 400),
    ],
    ids=["within", "one header", "many headers", "URL", "not HTTP"],
)
def test_a_requests_head_is_bounded(server, data, status):
    with sending(server, data) as connection:
        first, _, body = read_all(connection).partition(b"\r\n\r\n")
    assert first.startswith(b"HTTP/1.1 %d" % status)
    assert status == 200 or json.loads(body)["error_type"] == "validation"
