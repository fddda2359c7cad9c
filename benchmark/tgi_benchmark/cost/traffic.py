"""Seeded traces of traffic, and their modelled time on the real scheduler."""

import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tgi_server.engine.kv_cache.manager import KVCacheManager
from tgi_server.engine.packing import Packed, Packing
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.step import ChunkResult
from tgi_server.layers.attention.token_layout import TokenLayout, flat_block_table
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.cost import Work
from tgi_server.planner.planner import Plan
from tgi_server.protocol.messages import Request, ScoredToken
from tgi_server.worker.block_placement import BlockPlacement

_ANSWER_TOKEN, _SYSTEM_TOKEN = 0, 1
_SYSTEM_PROMPT = 200  # tokens, with which every chat and RAG request begins
_SAMPLED, _NOT_SAMPLED = ChunkResult(token=ScoredToken(_ANSWER_TOKEN, 0)), ChunkResult()


class Turn(NamedTuple):
    """One request of a conversation, whose prompt is all that came before it and a new message."""

    message_tokens: int
    answer_tokens: int


class Trace(NamedTuple):
    """Each client has one conversation at a time, and sends its next request as soon as it has an answer."""

    clients: int
    system_tokens: int
    conversations: list[list[Turn]]


def make_traces(context: int, requests: int, seed: int) -> dict[str, Trace]:
    """Returns traces within a context limit. RAG has half of chat's requests, and documents a tenth."""
    chance = random.Random(seed)

    def length(median: int, sigma: float, most: int) -> int:
        return min(math.ceil(chance.lognormvariate(math.log(median), sigma)), most)

    def answer(median: int) -> int:
        return length(median, 0.7, min(context // 4, 2048))

    chats: list[list[Turn]] = []
    while sum(map(len, chats)) < requests:
        turns = [Turn(length(100, 1.0, context // 4), answer(250)) for _ in range(chance.randint(1, 6))]
        while _SYSTEM_PROMPT + sum(map(sum, turns)) > context:
            turns.pop()
        chats.append(turns)
    passages = 3 * context // 4 - _SYSTEM_PROMPT
    rag = [[Turn(length(2500, 0.6, passages), answer(200))] for _ in range(requests // 2 or 1)]
    documents = [
        [Turn(chance.randint(context // 8, 3 * context // 4), answer(400))]
        for _ in range(requests // 10 or 1)
    ]
    return {
        "Chat": Trace(128, _SYSTEM_PROMPT, chats),
        "RAG": Trace(64, _SYSTEM_PROMPT, rag),
        "Long documents": Trace(16, 0, documents),
    }


def modelled_throughput(
    plan: Plan, trace: Trace, packing: Callable[[Plan, BucketManager], Packing] = Packed
) -> float:
    """Returns the output tokens a second, if each step and each copy of blocks took its estimated time."""
    groups, buckets, copies = plan.model.cache_groups, BucketManager.all_warm(plan), list[Work]()
    kv_cache = KVCacheManager(plan, prefix_caching=True)
    scheduler = Scheduler(plan, buckets, kv_cache, frozenset(), packing=packing)
    placements = [
        BlockPlacement(group, plan.limits, partial(_count_copy, copies, plan.cost.block_copy(group)))
        for group in groups
    ]
    unstarted = deque(enumerate(trace.conversations, start=_SYSTEM_TOKEN + 1))
    ongoing: dict[int, tuple[tuple[int, ...], Sequence[Turn]]] = {}  # the text so far, and the turns to come

    def send(number: int, text: tuple[int, ...], turns: Sequence[Turn]) -> None:
        prompt = text + (number,) * turns[0].message_tokens
        scheduler.add(Request(id=number, prompt_ids=prompt, max_new_tokens=turns[0].answer_tokens))
        ongoing[number] = prompt + (_ANSWER_TOKEN,) * turns[0].answer_tokens, turns[1:]

    seconds, tokens = 0.0, 0
    while unstarted or ongoing:
        while unstarted and len(ongoing) < trace.clients:
            number, turns = unstarted.popleft()
            send(number, (_SYSTEM_TOKEN,) * trace.system_tokens, turns)
        step = scheduler.schedule()
        assert step is not None
        seconds += buckets.seconds[step.bucket] + buckets.seconds.get(Bucket("sample", step.sample_rows), 0)
        for index, placement in enumerate(placements if step.bucket.sliced else ()):
            placement.place(step.bucket, TokenLayout.of(step.chunks), flat_block_table(step.chunks, index))
        for output in scheduler.record(
            step, [_SAMPLED if each.sampling else _NOT_SAMPLED for each in step.chunks]
        ):
            tokens += 1
            if output.finish_reason and (rest := ongoing.pop(output.request_id))[1]:
                send(output.request_id, *rest)
    return tokens / (seconds + sum(copies, Work()).seconds(plan.device.rates))


def _count_copy(copies: list[Work], work: Work, *_: object) -> None:
    copies.append(work)
