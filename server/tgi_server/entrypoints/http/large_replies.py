"""Building of replies that have so many tokens that they would stall the event loop."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

ResultT = TypeVar("ResultT")

# Up to here a reply takes a few milliseconds, even with log-probabilities.
_MOST_TOKENS_ON_THE_LOOP = 512


async def build_reply(tokens: int, build: Callable[[], ResultT]) -> ResultT:
    return build() if tokens <= _MOST_TOKENS_ON_THE_LOOP else await asyncio.to_thread(build)
