"""Runs several generations for one HTTP request, which succeed or fail together."""

import asyncio
from collections.abc import Coroutine, Iterable
from typing import Any, TypeVar

from starlette.requests import Request

from tgi_server.entrypoints.http.access import tenant_of
from tgi_server.entrypoints.http.errors import BatchSizeError
from tgi_server.entrypoints.http.service import service_of
from tgi_server.protocol.errors import ValidationError

ResultT = TypeVar("ResultT")


def begin_batch(request: Request, field: str, count: int) -> None:
    """Marks a request as a batch. It refuses one that would get 429 even from an idle server, for ever."""
    service = service_of(request)
    limit, tenant = service.config.server.max_concurrent_requests, service.keys.tenants[tenant_of(request)]
    source = "--max-concurrent-requests"
    if (own := tenant.max_concurrent_requests) is not None and own < limit:
        limit, source = own, f"`max_concurrent_requests` of the API key `{tenant.name}`"
    if count == 0:
        raise ValidationError(f"`{field}` cannot be empty")
    if count > limit:
        raise BatchSizeError(f"`{field}` must have at most {limit} entries. Given: {count} ({source})")
    request.state.is_batch = True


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
