"""One run: requests go out in a fixed number of streams, or at given times. It ends with the last answer."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

import aiohttp

from tgi_benchmark.events import CompletionReader
from tgi_benchmark.results import Request, Run, Workload
from tgi_server.frontend.data_files.prompts_file import Prompt, plain_text

# A peer at a precision that the CPU lacks can take many minutes to reach its last prompt.
SILENCE_LIMIT_SECONDS = 1800
CONNECT_LIMIT_SECONDS = 10

_Answer = tuple[Request, str]
_ROUTES = {"completions": "/v1/completions", "chat": "/v1/chat/completions", "tgi": "/generate_stream"}


@dataclass(frozen=True)
class Endpoint:
    url: str
    # OpenAI's API cannot ask for an exact length, so each server has request fields of its own for it.
    exact_length_fields: Mapping[str, object] = field(default_factory=lambda: {"ignore_eos": True})
    # Unless the user gives one: servers name theirs differently, and TGI would take it for an adapter's.
    model: str | None = None
    api_key: str | None = field(default=None, repr=False)

    @property
    def name(self) -> str:
        """Results get shared, so a password in the URL stays out of it."""
        return urlsplit(self.url).netloc.rpartition("@")[2]

    def address(self, workload: Workload) -> str:
        return self.url.rstrip("/").removesuffix("/v1") + _ROUTES[workload.api]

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
    """With the answers' texts. `arrivals` are in seconds from the start; without them, each stream sends as
    soon as it is answered."""
    timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_LIMIT_SECONDS, sock_read=SILENCE_LIMIT_SECONDS)
    headers = {"Authorization": f"Bearer {endpoint.api_key}"} if endpoint.api_key else {}
    streams = asyncio.Semaphore(workload.streams)

    async def send(prompt: Prompt, due: float) -> _Answer:
        reader = CompletionReader()

        def receive(data: bytes) -> None:
            reader.feed(data, time.perf_counter() - start - due)
            on_events(data.count(b"data:"))

        if problem := await _post(
            session, endpoint.address(workload), endpoint.body(workload, prompt), receive
        ):
            reader.fail(problem.replace(endpoint.api_key, "[hidden]") if endpoint.api_key else problem)
        return reader.finish(workload, due), "".join(reader.texts)

    async def in_turn(prompt: Prompt) -> _Answer:
        async with streams:
            return await send(prompt, time.perf_counter() - start)

    async def on_time(prompt: Prompt, due: float) -> _Answer:
        # Timed from when it was due, so that a client that falls behind cannot flatter the server.
        await asyncio.sleep(start + due - time.perf_counter())
        return await send(prompt, due)

    # The default pool would hold back every stream after the hundredth.
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout, headers=headers) as session:
        start = time.perf_counter()
        work = map(in_turn, prompts) if arrivals is None else map(on_time, prompts, arrivals)
        requests, texts = zip(*await asyncio.gather(*work), strict=True)
        return Run(seconds=time.perf_counter() - start, requests=list(requests)), list(texts)


async def _post(
    session: aiohttp.ClientSession, address: str, body: object, receive: Callable[[bytes], None]
) -> str | None:
    """What went wrong, if anything did."""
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
