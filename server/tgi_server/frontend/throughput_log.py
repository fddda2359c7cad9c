"""Logs the throughput every few seconds, unless the server is idle."""

import asyncio
import logging
import time

from tgi_server.config.logs import with_fields
from tgi_server.frontend.async_llm import AsyncLLM

logger = logging.getLogger(__name__)

INTERVAL_SECONDS = 5.0


async def log_throughput(llm: AsyncLLM) -> None:
    """Runs until it is cancelled, unless the setting turns it off."""
    metrics = llm.metrics
    before, since = metrics.tokens.copy(), time.monotonic()
    while not llm.config.observability.disable_log_stats:
        await asyncio.sleep(INTERVAL_SECONDS)
        tokens, now, load = metrics.tokens.copy(), time.monotonic(), metrics.engine_load()
        if tokens != before or load.running or load.waiting:
            rates = {
                f"{kind}_tokens_per_second": round((tokens[kind] - before[kind]) / (now - since), 1)
                for kind in tokens
                if kind != "pooling" or tokens[kind]
            }
            fields = rates | load._asdict() | {"kv_cache_usage": round(load.kv_cache_usage, 3)}
            logger.info("Throughput", extra=with_fields(fields))
        before, since = tokens, now
