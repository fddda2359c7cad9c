"""Measures how much of a card's work is padding, with the real scheduler on a seeded trace and no model."""

import math
import random
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.engine.kv_cache.manager import KVCacheManager
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.step import ChunkResult, Step
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS, replace_buckets
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning import StepHistogram, bin_step_size
from tgi_server.protocol.messages import Request, ScoredToken
from tgi_server.tools.tune import best_buckets

# Log-normal lengths, as a median and a sigma, and arrivals a second that rise and fall.
_PROMPT, _ANSWER, _LONGEST = (200, 1.0), (200, 0.8), 1024
_RATES = (2, 5, 10, 20, 35, 20, 10, 5)
_STEP_SECONDS, _TOKEN_SECONDS = 0.008, 0.00004
# tgi-gaudi's defaults.
_FORK_DECODE_ROWS, _FORK_PREFILL_ROWS, _FORK_WIDTH, _FORK_CONTEXT = 8, 4, 128, 2 * _LONGEST


class _Arrival(NamedTuple):
    seconds: float
    request: Request


def measure_padding(plan: Plan, config: Config, requests: int, seed: int) -> dict[str, dict[str, float]]:
    """Compares the planned buckets, tuned ones and tgi-gaudi's rule. Tuning uses a trace of its own."""
    seen, trace = (_trace(plan, requests, random.Random(f"{seed} {part}")) for part in ("seen", "new"))
    needs = StepHistogram(bin_step_size(step.unpadded) for step in _steps(plan, seen) if step.unpadded)
    best = best_buckets(needs, plan, config, MAX_MODEL_BUCKETS)
    tuned = replace(plan, buckets=replace_buckets(plan.buckets, best, plan.limits))
    steps = list(_steps(plan, trace))
    return {
        "planned shapes": _shares(plan, steps),
        "tuned shapes": _shares(tuned, list(_steps(tuned, trace))),
        "tgi-gaudi's rule": _shares_of_fork(steps),
    }


def _trace(plan: Plan, count: int, chance: random.Random) -> list[_Arrival]:
    longest = min(_LONGEST, plan.limits.max_input_tokens, plan.limits.max_total_tokens // 2)

    def length(median: int, sigma: float) -> int:
        return min(math.ceil(chance.lognormvariate(math.log(median), sigma)), longest)

    arrivals, now = [], 0.0
    for number in range(count):
        now += chance.expovariate(_RATES[number * len(_RATES) // count])
        request = Request(id=number, prompt_ids=(0,) * length(*_PROMPT), max_new_tokens=length(*_ANSWER))
        arrivals.append(_Arrival(now, request))
    return arrivals


def _steps(plan: Plan, trace: Sequence[_Arrival]) -> Iterator[Step]:
    kv_cache = KVCacheManager(plan, prefix_caching=False)
    scheduler = Scheduler(plan, BucketManager.all_warm(plan), kv_cache, frozenset())
    coming, now, sampled = deque(trace), 0.0, ChunkResult(token=ScoredToken(0, 0))
    while coming or scheduler.running or scheduler.waiting:
        while coming and coming[0].seconds <= now:
            scheduler.add(coming.popleft().request)
        if step := scheduler.schedule():
            yield step
            scheduler.record(step, [sampled if chunk.sampling else ChunkResult() for chunk in step.chunks])
            now += _STEP_SECONDS + _TOKEN_SECONDS * step.bucket.tokens
        else:
            now = coming[0].seconds


def _shares(plan: Plan, steps: Sequence[Step]) -> dict[str, float]:
    computed = sum(step.bucket.tokens for step in steps)
    read = sum(step.bucket.blocks for step in steps if step.bucket.kind == "decode") * plan.limits.block_size
    useful = sum(plan.cost.seconds(step.unpadded) for step in steps if step.unpadded)
    return _row(steps, computed, read) | {
        "Of the modelled time, %": 100 * (1 - useful / sum(plan.cost.seconds(step.bucket) for step in steps)),
        "Shapes": len(plan.buckets.prefill + plan.buckets.decode),
    }


def _shares_of_fork(steps: Sequence[Step]) -> dict[str, float]:
    """Pads our batches by tgi-gaudi's rule. That flatters it, since its own batches never shrink."""

    def up(size: int, multiple: int) -> int:
        return ceil_div(size, multiple) * multiple

    decoded = sum(up(len(step.chunks), _FORK_DECODE_ROWS) for step in steps if step.bucket.kind == "decode")
    groups = ([c.end for c in step.chunks if c.sampling] for step in steps if step.bucket.kind == "prefill")
    prefilled = sum(
        up(len(prompts), _FORK_PREFILL_ROWS) * min(up(max(prompts) + 1, _FORK_WIDTH), _LONGEST)
        for prompts in groups
        if prompts
    )
    return _row(steps, decoded + prefilled, decoded * _FORK_CONTEXT)


def _row(steps: Sequence[Step], computed: int, read: int) -> dict[str, float]:
    tokens = sum(step.bucket.tokens - step.padding_tokens for step in steps)
    context = sum(chunk.end for step in steps if step.bucket.kind == "decode" for chunk in step.chunks)
    return {
        "Of computed tokens, %": 100 * (1 - tokens / computed),
        "Of the cache that decode reads, %": 100 * (1 - context / max(read, 1)),
        "Steps": len(steps),
    }
