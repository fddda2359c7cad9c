"""Streams from the simulated server. Events are parsed after the run, to leave the cores to the server."""

import asyncio
import re
import sys
import tempfile
import time
from itertools import islice

import msgspec
import psutil
import uvloop

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.host.clock import STEP_SECONDS, clock_words
from tgi_benchmark.load import Endpoint
from tgi_benchmark.process import HOST, free_port, start_process
from tgi_benchmark.prompts import load_tokenizer, make_prompts
from tgi_benchmark.results import Workload
from tgi_benchmark.summary import distribution
from tgi_server.config.config import Config

_TEXT = re.compile(rb'"text":"([^"]*)"')
_DELAY_TARGET_MS = 50
_REQUEST_HEAD = (
    b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n"
    b"Content-Type: application/json\r\nContent-Length: %d\r\n\r\n"
)

Reads = list[tuple[float, bytes]]


def measure_host(model_id: str, workload: Workload) -> dict[str, dict[str, float]]:
    """Returns each run's throughput, token delivery delay and CPU time per token."""
    tokenizer, port = load_tokenizer(model_id), free_port()
    clock = {word.encode(): ms for ms, word in enumerate(clock_words(tokenizer))}
    prompts, rows = make_prompts(tokenizer, workload), {}
    with tempfile.TemporaryDirectory(prefix="tgi-host-") as folder:
        config = Config.from_settings(
            model_id=model_id,
            device="hpu",
            device_memory=96 * 2**30,
            max_total_tokens=(workload.input_tokens or 0) + workload.output_tokens,
            max_concurrent_requests=workload.streams,
            max_batch_size=workload.streams,
            warmup="full",
            hostname=HOST,
            port=port,
            compile_cache=folder,
            shard_uds_path=f"{folder}/shard",
        )
        command = [sys.executable, "-m", "tgi_benchmark.host.launcher", msgspec.json.encode(config).decode()]
        with start_process(command, threads=1) as server:
            with progress("Starting"):
                server.wait_until_ready(port, "/ready")
            for number in range(1, workload.runs + 1):
                batch = list(islice(prompts, workload.streams))
                before, start = _cpu_seconds(server.process.pid), time.monotonic()
                with progress(f"Run {number} of {workload.runs}"):
                    streams = uvloop.run(_stream_all(port, workload, batch))
                seconds, after = time.monotonic() - start, _cpu_seconds(server.process.pid)
                used = {name: after[name] - before[name] for name in after}
                rows[f"run {number}"] = _figures(streams, clock, workload, seconds, used)
    return rows


class _Stream(asyncio.Protocol):
    """A raw connection that timestamps its reads. An HTTP library would use as much CPU as the server."""

    def __init__(self) -> None:
        self.reads: Reads = []
        self.ended = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.reads.append((time.monotonic(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.ended.set()


async def _stream_all(port: int, workload: Workload, prompts: list[str]) -> list[Reads]:
    async def stream_one(prompt: str) -> Reads:
        transport, stream = await asyncio.get_running_loop().create_connection(_Stream, HOST, port)
        body = msgspec.json.encode(Endpoint("").body(workload, prompt))
        transport.write(_REQUEST_HEAD % len(body) + body)
        await stream.ended.wait()
        return stream.reads

    try:
        return await asyncio.gather(*map(stream_one, prompts))
    except OSError as error:
        raise BenchmarkError(f"A stream failed: {error}") from None


def _figures(
    streams: list[Reads], clock: dict[bytes, int], workload: Workload, seconds: float, used: dict[str, float]
) -> dict[str, float]:
    delays = []
    for reads in streams:
        rest = b""
        for arrival, data in reads:
            events, _, rest = (rest + data).rpartition(b"\n")
            delays += [(1000 * arrival - clock[word]) % len(clock) for word in _TEXT.findall(events)]
    delay_stats = distribution(delays)
    if delay_stats is None or len(delays) != workload.streams * workload.output_tokens:
        raise BenchmarkError(f"{len(delays)} tokens arrived, of {workload.streams * workload.output_tokens}.")
    return {
        "Tokens/s": round(len(delays) / seconds),
        "Possible": round(workload.streams / STEP_SECONDS),
        f"Within {_DELAY_TARGET_MS} ms, %": 100
        * sum(delay <= _DELAY_TARGET_MS for delay in delays)
        / len(delays),
        "p99, ms": delay_stats.p99,
        **{f"{name}'s CPU, µs a token": 1e6 * spent / len(delays) for name, spent in used.items()},
    }


def _cpu_seconds(pid: int) -> dict[str, float]:
    """Returns the CPU time that all of the launcher's children have used, and the router's part of it."""
    used = dict.fromkeys(("Server", "Router"), 0.0)
    for child in psutil.Process(pid).children():
        used["Server"] += (seconds := sum(child.cpu_times()[:2]))
        used["Router"] += seconds * ("tgi_server.entrypoints.http" in " ".join(child.cmdline()))
    return used
