"""Asks a server what it is: TGI and tgi-hpu tell on /info, and vLLM has /version and /v1/models."""

import asyncio
import contextlib
from typing import Any

import aiohttp
from msgspec.structs import replace

from tgi_benchmark.errors import one_line
from tgi_benchmark.load import CONNECT_TIMEOUT_SECONDS, Endpoint
from tgi_benchmark.results import Server

_INFO_FIELDS = {
    "software": "router",
    "version": "version",
    "device": "model_device_type",
    "dtype": "model_dtype",
    "model": "model_id",
}


def identify(server: Server, endpoint: Endpoint) -> Server:
    """Returns the server with what it reports. One that reports nothing can still be measured."""
    facts = {name: text for name, text in asyncio.run(_ask(endpoint)).items() if isinstance(text, str)}
    return replace(server, **{name: one_line(text) for name, text in facts.items() if text.isprintable()})


async def _ask(endpoint: Endpoint) -> dict[str, Any]:
    timeout = aiohttp.ClientTimeout(total=CONNECT_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(timeout=timeout, headers=endpoint.headers) as session:

        async def get(path: str) -> dict[str, Any]:
            with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError, ValueError):
                async with session.get(endpoint.root + path, allow_redirects=False) as response:
                    if response.status == 200 and isinstance(body := await response.json(), dict):
                        return body
            return {}

        if "version" in (info := await get("/info")):
            return {name: info.get(field) for name, field in _INFO_FIELDS.items()}
        facts = {"version": (await get("/version")).get("version")}
        match (await get("/v1/models")).get("data"):
            case [{"owned_by": software, "id": model}, *_]:
                return facts | {"software": software, "model": endpoint.model or model}
        return facts
