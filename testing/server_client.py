"""What tests ask of a server over HTTP, whether it runs in their process, in its own or in a container."""

import abc
import contextlib
import json
import re
import time

import httpx

SMALL_LIMITS = (
    *("--dtype", "float32", "--block-size", "16"),
    *("--max-input-tokens", "128", "--max-total-tokens", "256"),
    *("--max-batch-prefill-tokens", "96", "--max-batch-total-tokens", "4096", "--max-batch-size", "16"),
    *("--pad-sequence-to-multiple-of", "32"),
)
# These leave room for the prompts that tools and schemas make.
LONG_LIMITS = (
    *("--dtype", "float32", "--max-input-tokens", "512", "--max-total-tokens", "640"),
    *("--max-batch-total-tokens", "8192", "--max-batch-size", "16"),
)
START_SECONDS = 300


class ServerClient(abc.ABC):
    """A client of the server on a loopback port."""

    def __init__(self, port):
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120)

    @abc.abstractmethod
    def log(self):
        """Returns all that the server has logged."""

    @abc.abstractmethod
    def is_running(self):
        """Returns whether the server may still answer."""

    def metric(self, name, headers=None, **labels):
        # Not prometheus_client's parser, which renames counters that do not end in _total.
        for line in self.http.get("/metrics", headers=headers).text.splitlines():
            match = re.fullmatch(r"(\w+)(?:\{(.*)\})? (\S+)", line)
            if match and match[1] == name and dict(re.findall(r'(\w+)="(.*?)"', match[2] or "")) == labels:
                return float(match[3])
        raise KeyError(f"{name} {labels}")

    def is_ready(self):
        return self.http.get("/ready").status_code == 200

    def wait_until(self, condition, seconds=START_SECONDS):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            assert self.is_running(), self.log()
            with contextlib.suppress(httpx.TransportError):
                if condition():
                    return
            time.sleep(0.05)
        raise TimeoutError(self.log())

    def wait_until_warm(self):
        self.wait_until(lambda: self.metric("tgi_warmup_progress") == 1)

    def generate(self, inputs, **parameters):
        """Returns the details of the reply."""
        body = {"inputs": inputs, "parameters": {"details": True, **parameters}}
        reply = self.http.post("/generate", json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()["details"]

    def token_ids(self, inputs, **parameters):
        return [token["id"] for token in self.generate(inputs, **parameters)["tokens"]]

    def stream(self, inputs, **parameters):
        body = {"inputs": inputs, "parameters": parameters}
        with self.http.stream("POST", "/generate_stream", json=body) as reply:
            assert reply.status_code == 200, reply.read()
            for line in reply.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))
