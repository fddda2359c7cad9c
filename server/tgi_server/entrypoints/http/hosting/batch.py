"""Runs several generations for one HTTP request, which succeed or fail together."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from starlette.requests import Request

from tgi_server.entrypoints.http.errors import BatchSizeError
from tgi_server.entrypoints.http.service import service_of
from tgi_server.protocol.errors import ValidationError

ResultT = TypeVar("ResultT")


def check_size(request: Request, field: str, count: int) -> None:
    """Refuses a batch that would get 429 even from an idle server, as its client would retry for ever."""
    limit = service_of(request).config.server.max_concurrent_requests
    if count == 0:
        raise ValidationError(f"`{field}` cannot be empty")
    if count > limit:
        raise BatchSizeError(
            f"`{field}` must have at most {limit} entries. Given: {count} (--max-concurrent-requests)"
        )


async def all_or_none(work: Iterable[Coroutine[Any, Any, ResultT]]) -> list[ResultT]:
    """Runs all the work at once. The first failure, such as a client that leaves, cancels the rest."""
    tasks = [asyncio.create_task(coroutine) for coroutine in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        # Their slots are free before the client hears of the failure.
        await asyncio.gather(*tasks, return_exceptions=True)
