"""Makes the tables of the `cost` mode, for Gaudi 2 and Gaudi 3 on paper."""

import logging
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from msgspec.structs import replace

from tgi_benchmark.cost.baseline import OnePromptPacking, baseline_plan
from tgi_benchmark.cost.operator_trace import StepTracer
from tgi_benchmark.cost.padding_loss import padding_loss
from tgi_benchmark.cost.published import PUBLISHED, Published, fixed_batch_throughput
from tgi_benchmark.cost.traffic import make_traces, modelled_throughput
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Figures, Workload
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.engine.packing import Packed
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.attention_shapes import query_tiles
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.estimates import requests_at_once, step_seconds
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

_CARDS = {"Gaudi 2": 96 * 2**30, "Gaudi 3": 128 * 2**30}
_CONTEXTS = (4096, 32768, 131072)
_LONG_ROWS, _LONG_CONTEXT = 16, 24000
_MIN_CONTEXT = 1024  # the traces' prompts need this much


def cost_figures(model_id: str, cards: int, contexts: Sequence[int] | None, workload: Workload) -> Figures:
    logging.getLogger("tgi_server.model.checkpoint").setLevel(logging.ERROR)  # it warns of random weights
    structure = _on_paper(model_id, "Gaudi 3", cards, max_total_tokens=_MIN_CONTEXT).structure
    if structure.spec.uses_fallback:
        raise BenchmarkError("This mode needs a model that the paged runner serves.")
    if min(contexts or _CONTEXTS) < _MIN_CONTEXT:
        raise BenchmarkError(f"--max-total-tokens must be at least {_MIN_CONTEXT}, to hold the traces.")
    contexts = contexts or sorted({min(each, structure.spec.max_positions or each) for each in _CONTEXTS})
    figures: Figures = defaultdict(dict)
    for card in _CARDS:
        for context in contexts:
            engine_config = _on_paper(model_id, card, cards, max_total_tokens=context)
            plan, row = engine_config.plan, f"{card}, {context}"
            figures["Modelled time over that with no padding"][row] = padding_loss(plan)
            ours, ratios = _throughputs(plan, workload)
            figures["Modelled output tokens/s"][row] = ours
            figures["Modelled throughput over the baseline's"][row] = ratios
            figures["The formula against the operator trace"][row] = _formula_errors(engine_config)
        if max(contexts) >= _LONG_CONTEXT and (gain := fp8_cache_gain(model_id, card, cards)):
            figures[f"Decode of {_LONG_ROWS} rows of {_LONG_CONTEXT} tokens"][card] = gain
    sizes = structure.spec.layers, structure.spec.hidden_size
    for run in PUBLISHED.get(sizes, ()) if structure.family == "llama" else ():
        row = f"{run.cards} x {run.card}, {run.input_tokens}/{run.output_tokens}"
        figures["Fixed batches in FP8, tokens/s"][row] = _beside_published(model_id, run)
    return dict(figures)


def fp8_cache_gain(model_id: str, card: str, cards: int) -> dict[str, float]:
    """Returns the modelled time of a long decode step with each cache, if the default plans hold it."""
    times = []
    for dtype in (None, "fp8_e4m3fn"):
        plan = _on_paper(model_id, card, cards, kv_cache_dtype=dtype).plan
        if plan.limits.max_total_tokens < _LONG_CONTEXT or requests_at_once(plan, _LONG_CONTEXT) < _LONG_ROWS:
            return {}
        blocks = _LONG_ROWS * ceil_div(_LONG_CONTEXT, plan.limits.block_size)
        bucket = BucketManager.all_warm(plan).fit(Bucket("decode", _LONG_ROWS, blocks, sliced=blocks))
        times.append(1000 * step_seconds(plan, bucket, _LONG_ROWS))
    return {"16-bit cache, ms": times[0], "FP8 cache, ms": times[1], "Speed-up": times[0] / times[1]}


def _on_paper(model_id: str, card: str, cards: int, **settings: Any) -> EngineConfig:
    settings |= {
        "device": "hpu",
        "device_memory": _CARDS[card],
        "random_weights": True,
        "tuned_shapes": False,
    }
    config = Config.from_settings(model_id=model_id, num_shard=cards, **settings)
    return create_engine_config(config, plan_only=True, rank_info=RankInfo(ParallelLayout.of(config)))


def _throughputs(plan: Plan, workload: Workload) -> tuple[dict[str, float], dict[str, float]]:
    """Returns the plan's throughput on each trace, and its ratio to the baseline's."""
    traces = make_traces(plan.limits.max_total_tokens, workload.requests_per_run, workload.seed)
    ours = {name: modelled_throughput(plan, trace) for name, trace in traces.items()}
    baseline = baseline_plan(plan)
    ratios = {
        name: ours[name] / modelled_throughput(baseline, trace, OnePromptPacking)
        for name, trace in traces.items()
    }
    return ours, ratios | {"Geometric mean": statistics.geometric_mean(ratios.values())}


def _formula_errors(engine_config: EngineConfig) -> dict[str, float]:
    """Returns the formula's largest error over all the buckets, and the size of the largest mask."""
    plan, tracer = engine_config.plan, StepTracer(engine_config)
    pairs = [tracer.compare(bucket) for bucket in plan.buckets.prefill + plan.buckets.decode]
    errors = {
        f"Worst error in {name}, %": max(
            100 * abs(getattr(formula, field) / getattr(counted, field) - 1) for formula, counted in pairs
        )
        for name, field in (("FLOPs", "flops"), ("bytes", "bytes"), ("launches", "launches"))
    }
    planes = [
        queries * keys * plan.cost.itemsize
        for bucket in plan.buckets.prefill
        for group in plan.model.cache_groups
        if not (tiles := query_tiles(bucket, group, plan.limits, plan.device.prefill_keeps_scores)).is_causal
        for queries, keys in tiles.planes
    ]
    return errors | {"Largest mask plane, MiB": max(planes) / 2**20}


def _beside_published(model_id: str, run: Published) -> dict[str, float]:
    settings = {"max_total_tokens": run.input_tokens + run.output_tokens, "max_batch_size": run.batch_size}
    in_bfloat16, in_fp8 = (
        _on_paper(model_id, run.card, run.cards, quantize="fp8", kv_cache_dtype=dtype, **settings).plan
        for dtype in (None, "fp8_e4m3fn")
    )
    # The other two are taken to hold every activation in FP8, which favours them.
    all_fp8 = replace(in_fp8, cost=replace(in_fp8.cost, itemsize=1))
    return {
        "Intel, measured": run.tokens_per_second,
        "Intel's run, modelled": fixed_batch_throughput(all_fp8, run, None),
        "Baseline": fixed_batch_throughput(baseline_plan(all_fp8), run, OnePromptPacking),
        "tgi-hpu, FP8 cache": fixed_batch_throughput(in_fp8, run, Packed),
        "tgi-hpu, BF16 cache": fixed_batch_throughput(in_bfloat16, run, Packed),
    }
