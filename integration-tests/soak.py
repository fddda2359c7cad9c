"""Many clients, some misbehaving. Each answer is checked against the one that its request gets alone."""

import asyncio
import json
import random
import time
from collections import Counter

import aiohttp

from references import TEXT

MALFORMED = (
    b'{"inputs": "unfinished',
    b'{"inputs": 7}',
    b'{"inputs": ""}',
    b"\xff\xfe",
    b"[" * 5000,
    b'{"inputs": "a", "parameters": {"top_k": -5}}',
    b'{"inputs": "a", "parameters": {"grammar": {"type": "regex", "value": "([0-9"}}}',
    json.dumps({"inputs": TEXT * 20}).encode(),
)
STYLES = (
    {},
    {"do_sample": True},
    {"temperature": 0.7, "top_k": 30, "top_p": 0.9, "top_n_tokens": 2},
    {"do_sample": True, "repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"typical_p": 0.8, "watermark": True},
    {"do_sample": True, "stop": ["."]},
    {"do_sample": True, "grammar": {"type": "regex", "value": "( [a-z]{2,8}){3,12}"}},
    {"decoder_input_details": True},
)


def make_bodies(count, rng):
    """Those of the same start share a prefix."""
    words = TEXT.split()
    return [
        {
            "inputs": " ".join(words[(start := rng.randrange(0, 60, 10)) : start + rng.randint(1, 80)]),
            "parameters": {"details": True, "seed": number, "max_new_tokens": rng.randint(1, 64)}
            | STYLES[number % len(STYLES)],
        }
        for number in range(count)
    ]


class Clients:
    def __init__(self, url, bodies, answers):
        self.counts, self.live_seconds, self.is_over = Counter(), [], False
        self._url, self._pairs = url, list(zip(bodies, answers, strict=True))

    async def run(self, clients, director):
        """Until the director returns."""
        timeout, connector = aiohttp.ClientTimeout(total=300), aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(self._url, timeout=timeout, connector=connector) as self._session:
            members = [self._client(random.Random(seed)) for seed in range(clients)]
            await asyncio.gather(*members, self._probe(), self._direct(director))

    async def _direct(self, director):
        try:
            await asyncio.to_thread(director)
        finally:
            self.is_over = True

    async def _probe(self):
        while not self.is_over:
            started = time.perf_counter()
            async with self._session.get("/live") as reply:
                assert reply.status == 200
            self.live_seconds.append(time.perf_counter() - started)
            await asyncio.sleep(0.05)

    async def _client(self, rng):
        luck = rng.random()
        while not self.is_over:
            if luck < 0.1:
                outcome = await self._send_malformed(rng.choice(MALFORMED))
            else:
                patience = rng.uniform(0, 1) ** 2 if luck < 0.35 else None
                try:
                    outcome = await asyncio.wait_for(self._ask(*rng.choice(self._pairs), rng), patience)
                except asyncio.TimeoutError:
                    assert patience is not None
                    outcome = "left"
            self.counts[outcome] += 1
            if outcome in (429, 503):
                await asyncio.sleep(rng.uniform(0.1, 0.5))
            else:
                luck = rng.random()

    async def _send_malformed(self, data):
        headers = {"content-type": "application/json"}
        async with self._session.post("/generate", data=data, headers=headers) as reply:
            assert reply.status in (400, 422, 429, 503), await reply.text()
            return "refused" if reply.status in (400, 422) else reply.status

    async def _ask(self, body, alone, rng):
        is_stream = rng.random() < 0.7 and "decoder_input_details" not in body["parameters"]
        async with self._session.post("/generate_stream" if is_stream else "/generate", json=body) as reply:
            if reply.status in (429, 503):
                return reply.status
            assert reply.status == 200, await reply.text()
            if is_stream:
                events = [json.loads(line[5:]) async for line in reply.content if line.startswith(b"data:")]
                assert [event.get("token") for event in events] == alone["details"]["tokens"], events[-1]
                assert events[-1]["generated_text"] == alone["generated_text"]
            else:
                assert await reply.json() == alone
        return "answered"
