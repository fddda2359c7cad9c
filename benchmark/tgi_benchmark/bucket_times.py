"""Times flat attention on this machine's device: at two context limits, and bucket by bucket."""

import json
import random
import statistics
import time
from itertools import combinations
from operator import truediv

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Figures, Workload
from tgi_server.config.config import Config
from tgi_server.engine.core import EngineCore
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.messages import Request

_LIMITS = (1152, 32768)
_BATCH_SIZE, _STREAMS, _PROMPT_TOKENS, _DECODE_STEPS = 128, 16, 1000, 60
_TIMED_BUCKETS = 24  # of each kind
_MAX_RATIO = 40  # a bucket that should take this many times as long as the cheapest of its kind is not timed
_CLEAR_RATIO = 1.2


def measure_buckets(model_id: str, workload: Workload) -> Figures:
    engines = {limit: _open_engine(model_id, limit) for limit in _LIMITS}
    chance, times = random.Random(workload.seed), dict[int, list[float]]()
    for limit, engine in engines.items():
        _start_streams(engine, chance)
        times[limit] = []
    # The engines take single steps in turn, so that a drift in the machine's speed favours neither.
    for _ in range(_DECODE_STEPS):
        for limit, engine in engines.items():
            times[limit].append(_decode_seconds(engine))
    engine = engines[_LIMITS[-1]]
    return {
        f"Decode of {_STREAMS} streams of {_PROMPT_TOKENS} tokens": {
            f"Limit {limit}": {
                "Step, ms": 1000 * statistics.median(each),
                "Over the first": statistics.median(map(truediv, each, times[_LIMITS[0]])),
            }
            for limit, each in times.items()
        },
        "The cost model's order of buckets against the clock's": {
            "Prefill": _agreement(engine, engine.plan.buckets.prefill, workload.runs),
            "Decode": _agreement(engine, engine.plan.buckets.decode, workload.runs),
        },
    }


def _open_engine(model_id: str, limit: int) -> EngineCore:
    """Opens an engine without the CPU's kernels, whose attention would skip the padding."""
    settings = {
        "max_total_tokens": limit,
        "max_batch_size": _BATCH_SIZE,
        "warmup": "off",
        "tuned_shapes": False,
        # Small models have fewer positions, but no request here reaches them.
        "config_override": json.dumps({"max_position_embeddings": _LIMITS[-1]}),
    }
    config = Config.from_settings(model_id=model_id, disable_custom_kernels=True, **settings)
    return create_engine(create_engine_config(config))


def _start_streams(engine: EngineCore, chance: random.Random) -> None:
    """Adds the streams, and steps until they all decode."""
    for number in range(_STREAMS):
        prompt = tuple(chance.choices(range(engine.plan.model.vocab_size), k=_PROMPT_TOKENS))
        new_tokens = _LIMITS[0] - _PROMPT_TOKENS
        engine.add(Request(id=number, prompt_ids=prompt, max_new_tokens=new_tokens, ignore_eos=True))
    _decode_seconds(engine)


def _decode_seconds(engine: EngineCore) -> float:
    """Returns the time of the next decode step that has all the streams."""
    while engine.has_work:
        if (step := engine.step().step) and step.kind == "decode" and step.requests == _STREAMS:
            return step.seconds
    raise BenchmarkError(f"The KV cache does not hold {_STREAMS} streams of this model: name a smaller one.")


def _agreement(engine: EngineCore, buckets: tuple[Bucket, ...], runs: int) -> dict[str, float]:
    """Times evenly spread buckets, and counts the pairs that the model orders as the clock does."""
    estimate = engine.plan.cost.seconds
    ordered = sorted(buckets, key=estimate)
    ordered = [bucket for bucket in ordered if estimate(bucket) <= _MAX_RATIO * estimate(ordered[0])]
    count = min(_TIMED_BUCKETS, len(ordered))
    chosen = [ordered[index * len(ordered) // count] for index in range(count)]
    measured = {bucket: min(_seconds(engine, bucket) for _ in range(runs)) for bucket in chosen}
    pairs = list(combinations(chosen, 2))
    clear = [(low, high) for low, high in pairs if estimate(high) >= _CLEAR_RATIO * estimate(low)]

    def in_order(of: list[tuple[Bucket, Bucket]]) -> float:
        return 100 * statistics.fmean(measured[low] <= measured[high] for low, high in of)

    return {"Buckets": count, "Pairs in order, %": in_order(pairs), "Of those 20% apart, %": in_order(clear)}


def _seconds(engine: EngineCore, bucket: Bucket) -> float:
    started = time.perf_counter()
    engine.executor.warm_up(bucket)
    return time.perf_counter() - started
