"""Sends one run of requests, at a fixed concurrency or at given arrival times."""

import asyncio
import json
import time
import urllib.request
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import aiohttp

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.events import CompletionReader
from tgi_benchmark.results import Request, Run, Workload
from tgi_server.frontend.data_files.prompts_file import Prompt, plain_text

# A peer that runs in a precision without hardware support can take many minutes to reach its last prompt.
READ_TIMEOUT_SECONDS = 1800
CONNECT_TIMEOUT_SECONDS = 10

_Response = tuple[Request, str]
_ROUTES = {"completions": "/v1/completions", "chat": "/v1/chat/completions", "tgi": "/generate_stream"}


@dataclass(frozen=True)
class Endpoint:
    """A server's address, and the server-specific parts of a request."""

    url: str
    # OpenAI's API cannot ask for an exact output length, so each server has its own fields for that.
    exact_length_fields: Mapping[str, object] = field(default_factory=lambda: {"ignore_eos": True})
    # This is omitted by default: servers name their models differently, and TGI would read it as an adapter
    # id.
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """The host and port. Any password in the URL is left out, because results get shared."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    @property
    def root(self) -> str:
        return self.url.rstrip("/").removesuffix("/v1")

    @property
    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self.api_key}"} if self.api_key else {}

    def address(self, workload: Workload) -> str:
        return self.root + _ROUTES[workload.api]

    def body(self, workload: Workload, prompt: Prompt) -> dict[str, object]:
        length = {} if workload.stop_at_eos else self.exact_length_fields
        if workload.api == "tgi":
            parameters = {"max_new_tokens": workload.output_tokens, "details": True, **length}
            return {"inputs": plain_text(prompt), "parameters": parameters}
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return {
            **({"messages": chat} if workload.api == "chat" else {"prompt": plain_text(prompt)}),
            **({} if self.model is None else {"model": self.model}),
            "max_tokens": workload.output_tokens,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **length,
        }


async def send_run(
    endpoint: Endpoint,
    workload: Workload,
    prompts: Sequence[Prompt],
    arrivals: Sequence[float] | None,
    on_events: Callable[[int], None],
) -> tuple[Run, list[str]]:
    """Sends the prompts, and returns the run with the generated texts after the last response ends.

    `arrivals` are seconds from the start of the run. Without them, each stream sends its next request as soon
    as the previous one is answered.
    """
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS)
    headers, streams = endpoint.headers, asyncio.Semaphore(workload.streams)

    async def send(prompt: Prompt, due: float) -> _Response:
        reader = CompletionReader()

        def receive(data: bytes) -> None:
            reader.feed(data, time.perf_counter() - start - due)
            on_events(data.count(b"data:"))

        if problem := await _post(
            session, endpoint.address(workload), endpoint.body(workload, prompt), receive
        ):
            reader.fail(problem.replace(endpoint.api_key, "[hidden]") if endpoint.api_key else problem)
        return reader.finish(workload, due), "".join(reader.texts)

    async def send_when_free(prompt: Prompt) -> _Response:
        async with streams:
            return await send(prompt, time.perf_counter() - start)

    async def send_on_schedule(prompt: Prompt, due: float) -> _Response:
        # Latency counts from the scheduled time, so a client that falls behind cannot make the server look
        # faster.
        await asyncio.sleep(start + due - time.perf_counter())
        return await send(prompt, due)

    # The default pool would hold back every stream after the hundredth.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        start = time.perf_counter()
        sends = map(send_when_free, prompts) if arrivals is None else map(send_on_schedule, prompts, arrivals)
        requests, texts = zip(*await asyncio.gather(*sends), strict=True)
        return Run(seconds=time.perf_counter() - start, requests=list(requests)), list(texts)


async def _post(
    session: aiohttp.ClientSession, address: str, body: object, receive: Callable[[bytes], None]
) -> str | None:
    """Streams a response into `receive`. Returns an error message, or None on success."""
    try:
        async with session.post(address, json=body, allow_redirects=False) as response:
            if response.status != 200:
                return f"HTTP {response.status}: {await response.text(errors='replace')}"
            async for data in response.content.iter_any():
                receive(data)
    except aiohttp.ClientConnectorError as error:
        return f"cannot connect to {error.host}:{error.port} ({error.os_error}); is the server running?"
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def request_json(url: str, body: Any = None, content_type: str = "application/json") -> Any:
    """Sends a GET request, or a POST if there is a body, and returns the JSON response."""
    data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            urllib.request.Request(url, data, {"content-type": content_type})
        ) as reply:
            return json.load(reply)
    except HTTPError as error:
        raise BenchmarkError(f"{url} returned an error: {error.read().decode(errors='replace')}") from None
    except OSError as error:
        raise BenchmarkError(f"{url} does not answer: {error}") from None
