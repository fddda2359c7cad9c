"""One run: every stream's request is sent at once, and the run ends with the last answer."""

import asyncio
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import aiohttp

from tgi_benchmark.events import CompletionReader
from tgi_benchmark.results import Request, Run, Workload

# A peer at a precision that the CPU lacks can take many minutes to reach its last prompt.
SILENCE_LIMIT_SECONDS = 1800
CONNECT_LIMIT_SECONDS = 10


@dataclass(frozen=True)
class Endpoint:
    url: str
    # OpenAI's API cannot ask for an exact length, so each server has request fields of its own for it.
    exact_length_fields: Mapping[str, object] = field(default_factory=lambda: {"ignore_eos": True})

    @property
    def completions_url(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + "/v1/completions"


async def run_streams(
    endpoint: Endpoint, workload: Workload, prompts: list[str], on_events: Callable[[int], None]
) -> Run:
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_LIMIT_SECONDS, sock_read=SILENCE_LIMIT_SECONDS)
    # The default pool would hold back every stream after the hundredth.
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=timeout) as session:
        start = time.perf_counter()
        requests = await asyncio.gather(
            *(_stream(session, endpoint, workload, prompt, on_events) for prompt in prompts)
        )
        return Run(seconds=time.perf_counter() - start, requests=requests)


async def _stream(
    session: aiohttp.ClientSession,
    endpoint: Endpoint,
    workload: Workload,
    prompt: str,
    on_events: Callable[[int], None],
) -> Request:
    # No `model`: servers name theirs differently, and TGI would take the name for an adapter's.
    body = {
        "prompt": prompt,
        "max_tokens": workload.output_tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
        **endpoint.exact_length_fields,
    }
    reader = CompletionReader()
    start = time.perf_counter()
    try:
        async with session.post(endpoint.completions_url, json=body, allow_redirects=False) as response:
            if response.status == 200:
                async for data in response.content.iter_any():
                    reader.feed(data, time.perf_counter() - start)
                    on_events(data.count(b"data:"))
            else:
                reader.fail(f"HTTP {response.status}: {await response.text(errors='replace')}")
    except aiohttp.ClientConnectorError as error:
        reader.fail(f"cannot connect to {error.host}:{error.port} ({error.os_error}); is the server running?")
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        reader.fail(f"{type(error).__name__}: {error}")
    return reader.finish(workload)
