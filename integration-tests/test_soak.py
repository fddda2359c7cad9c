"""Twice the clients that the server has room for, while its engine is killed again and again."""

import asyncio
import random
import statistics
import time
from collections import defaultdict

import psutil
import pytest

from harness import SMOLLM, launch, local_only
from soak import Clients, make_bodies

pytestmark = [pytest.mark.release, pytest.mark.alone, local_only]

SLOTS, POOL, KEY = 16, 640, "a-key-that-no-log-holds"
# Fewer rows than slots, and too few blocks for the rows: requests queue, are preempted and evict each other.
FLAGS = (
    *("--execution", "graphs", "--max-input-tokens", "128", "--max-total-tokens", str(POOL)),
    *("--max-batch-total-tokens", str(POOL), "--max-batch-prefill-tokens", "64", "--max-batch-size", "12"),
    *("--max-concurrent-requests", str(SLOTS), "--log-level", "debug"),
)
GAUGES = ("queue_size", "batch_current_size", "batch_current_max_tokens", "kv_cache_usage", "load")
MINUTES, KILLS = 20, 10
SECONDS_BETWEEN_KILLS = 60  # the last engine lives long, or its restarts would hide a leak


def test_every_accepted_request_is_answered_as_it_is_alone(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # the server has every core, not a worker's share
    bodies, interrupted = make_bodies(96, random.Random(0)), []
    memory = defaultdict(lambda: defaultdict(list))

    def direct():
        started = since = time.monotonic()
        while (now := time.monotonic()) - started < 60 * MINUTES or now - since < 3:
            time.sleep(0.5)
            if len(interrupted) < KILLS and now - since > SECONDS_BETWEEN_KILLS:
                interrupted.append(server.metric("tgi_batch_current_size"))
                server.engine().kill()
                server.wait_until(lambda: server.metric("tgi_engine_restarts_total") == len(interrupted))
                server.wait_until(server.is_ready)
                since = time.monotonic()
            elif now - started > 180 and now - since > 20:
                processes = psutil.Process(server.process.pid), server.router(), server.engine()
                for name, process in zip(("launcher", "router", "engine"), processes, strict=True):
                    memory[name][(now - started) // 60].append(process.memory_info().rss)

    with launch(SMOLLM, *FLAGS, env={"HF_TOKEN": KEY, "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}) as server:
        answers = [server.http.post("/generate", json=body).raise_for_status().json() for body in bodies]
        clients = Clients(server.url, bodies, answers)
        asyncio.run(clients.run(2 * SLOTS, direct))

        server.wait_until(lambda: not any(server.metric(f"tgi_{gauge}") for gauge in GAUGES), 10)
        counted = ("preemptions_total", "prefix_cache_hit_tokens_total", "engine_restarts_total")
        totals = {name: server.metric(f"tgi_{name}") for name in counted}
        # Only a whole pool holds this request.
        whole = server.generate(" a" * 128, max_new_tokens=POOL - 128, ignore_eos=True)
        log = server.log()

    slowest = statistics.quantiles(clients.live_seconds, n=100)[-1]
    # A single sample has the temporaries of whatever step is running.
    by_minute = {name: list(map(statistics.median, sizes.values())) for name, sizes in memory.items()}
    spreads = {name: max(sizes) / min(sizes) - 1 for name, sizes in by_minute.items()}
    print({name: [round(size / 2**20, 1) for size in sizes] for name, sizes in by_minute.items()})
    print(dict(clients.counts), totals, f"/live at the 99th percentile: {slowest:.3f} s; memory: {spreads}")
    assert set(clients.counts) == {"answered", "left", "refused", 429, 503}
    assert whole["generated_tokens"] == POOL - 128
    assert totals["engine_restarts_total"] == KILLS
    assert min(interrupted) > 0
    assert [word for word in ("Traceback", KEY, "Fishermen", "lighthouse") if word in log] == []
    assert all(totals.values())
    assert slowest < 0.25
    assert max(spreads.values()) < 0.05
