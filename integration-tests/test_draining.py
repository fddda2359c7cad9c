"""What was in progress when a signal came is finished, and what comes later is refused."""

import json
import os
import signal
import socket
import time

import psutil
import pytest

from faulty_engine import SLOW, launch_faulty
from harness import local_only

pytestmark = [pytest.mark.servers, local_only]

DATA = b'{"prompt": "a", "completion": "b"}\n' * 1000
FORM = (
    b'--x\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nfine-tune\r\n'
    b'--x\r\nContent-Disposition: form-data; name="file"; filename="data.jsonl"\r\n\r\n%b\r\n--x--\r\n' % DATA
)


class SlowRequest:
    """A POST that the server has begun to read, and whose body comes when `finish` is called."""

    def __init__(self, server, path, content_type, body):
        self._body = body
        self._socket = socket.create_connection(("127.0.0.1", server.port), 60)
        self._reader = self._socket.makefile("rb")
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nExpect: 100-continue\r\n"
        self._socket.sendall(
            f"{head}Content-Type: {content_type}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
        )
        assert b"100 Continue" in self._reader.readline() + self._reader.readline()

    def finish(self):
        self._socket.sendall(self._body)
        return self.reply()

    def reply(self):
        with self._socket, self._reader:
            head, _, body = self._reader.read().partition(b"\r\n\r\n")
        return int(head.split()[1]), json.loads(body)


def begin_upload(server):
    return SlowRequest(server, "/v1/files", "multipart/form-data; boundary=x", FORM)


def test_sigterm_lets_an_upload_and_a_slow_body_finish(tmp_path):
    with launch_faulty("--adapter-dir", str(tmp_path), "--fine-tuning") as server:
        upload = begin_upload(server)
        body = json.dumps({"inputs": "1,2", "parameters": {"max_new_tokens": 3}}).encode()
        generation = SlowRequest(server, "/generate", "application/json", body)
        server.process.terminate()
        server.wait_until(lambda: not server.is_ready())
        time.sleep(2)  # longer than the time that finished replies get for their last bytes
        status, file = upload.finish()
        assert status == 200
        assert file["bytes"] == len(DATA)
        late = server.http.post("/v1/files", data={"purpose": "fine-tune"}, files={"file": DATA})
        assert late.status_code == 503
        assert server.http.get("/live").status_code == 200
        assert server.http.post("/generate", json={"inputs": "1"}).status_code == 503
        assert server.metric("tgi_ready") == 0
        assert generation.finish()[0] == 200
        assert server.process.wait(30) == 0
    assert DATA in [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]


def test_an_upload_that_outlasts_the_drain_gets_503(tmp_path):
    flags = "--adapter-dir", str(tmp_path), "--fine-tuning", "--graceful-termination-timeout", "0"
    with launch_faulty(*flags) as server:
        upload = begin_upload(server)
        server.process.terminate()
        status, body = upload.reply()
        assert status == 503
        assert "shutting down" in body["error"]["message"]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log()


@pytest.mark.usefixtures("default_hangup")
@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGTERM], ids=["SIGHUP", "SIGTERM"])
def test_a_stream_finishes_on_the_same_engine_when_every_process_gets_the_signal(number):
    with launch_faulty() as server:
        events = server.stream(f"{SLOW},1", max_new_tokens=100, ignore_eos=True)
        next(events)
        for process in (server.process, *psutil.Process(server.process.pid).children()):
            os.kill(process.pid, number)
        assert [event["index"] for event in events] == list(range(2, 101))
        assert server.process.wait(30) == 0
        assert "Restarting" not in server.log()


@pytest.mark.usefixtures("default_hangup")
def test_under_nohup_a_hangup_changes_nothing():
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with launch_faulty() as server:
        server.process.send_signal(signal.SIGHUP)
        assert len(list(server.stream(f"{SLOW},1", max_new_tokens=50, ignore_eos=True))) == 50
        assert server.is_ready()
