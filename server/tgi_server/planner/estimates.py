"""What an operator can expect of one replica: how many requests at once, and about how fast."""

from msgspec import Struct

from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

TYPICAL_CONTEXT = 1024


class Speed(Struct, frozen=True, kw_only=True):
    """The cost model's figures for requests of one length. The field names are keys of `plan --json`."""

    context_tokens: int
    requests: int  # that run at once
    prefill_seconds: float  # for one prompt of that length
    tokens_per_second_alone: float
    tokens_per_second: float  # of all the requests together


def requests_at_once(plan: Plan, context: int) -> int:
    """Returns how many requests of `context` tokens can run at once, if they share no prefix."""
    limits = plan.limits
    blocks = ceil_div(context - 1, limits.block_size)
    held = (
        limits.pool_blocks(group) // min(blocks, limits.request_blocks(group))
        for group in plan.model.cache_groups
    )
    # A decode bucket counts whole contexts, also where every layer has a window.
    return min(limits.max_batch_size, limits.num_kv_blocks // blocks, *held)


def step_seconds(plan: Plan, bucket: Bucket, sample_rows: int) -> float:
    """Returns the estimate for a step on a bucket, with its sampling, in one pipeline stage."""
    sampling = plan.cost.seconds(Bucket("sample", sample_rows)) if sample_rows else 0
    return plan.cost.seconds(bucket) + sampling


def reason_for_no_estimate(plan: Plan) -> str | None:
    """Returns why the cost model's times would mean nothing for this plan, or None if they are estimates."""
    model = plan.model
    if not plan.device.rates.is_published:
        return "this device's rates are not known"
    if model.other_parameters - model.vocab_size * model.hidden_size > model.linear_parameters:
        return "the cost model counts linear layers, and most of this model's weights are not in those"
    return None


def estimate_speeds(plan: Plan) -> dict[str, Speed]:
    """Returns the speeds at a typical length and at the full one, if there is an estimate."""
    if reason_for_no_estimate(plan):
        return {}
    buckets, longest = BucketManager.all_warm(plan), plan.limits.max_total_tokens
    speeds = {}
    for name, context in {"typical": min(TYPICAL_CONTEXT, longest), "full_length": longest}.items():
        requests = requests_at_once(plan, context)
        speeds[name] = Speed(
            context_tokens=context,
            requests=requests,
            prefill_seconds=_prefill_seconds(plan, buckets, min(context, plan.limits.max_input_tokens)),
            tokens_per_second_alone=_decode_rate(plan, buckets, 1, context),
            tokens_per_second=_decode_rate(plan, buckets, requests, context),
        )
    return speeds


def _decode_rate(plan: Plan, buckets: BucketManager, requests: int, context: int) -> float:
    """Returns tokens a second. A pipeline's stages each work on their own share of the requests."""
    stages, width = plan.parallel.pipeline, ceil_div(context - 1, plan.limits.block_size)
    rows = ceil_div(requests, stages)
    if plan.model.uses_fallback:  # its steps may hold fewer rows, which then take turns
        rows = next(n for n in range(rows, 0, -1) if buckets.find(Bucket("decode", n, width)))
        bucket = buckets.fit(Bucket("decode", rows, width))
    else:
        bucket = buckets.fit(Bucket("decode", rows, rows * width, sliced=rows * width))
    seconds = step_seconds(plan, bucket, buckets.fit(Bucket("sample", rows)).tokens)
    return min(rows, requests / stages) / seconds


def _prefill_seconds(plan: Plan, buckets: BucketManager, prompt: int) -> float:
    limits, times = plan.limits, []
    for start in range(0, prompt, limits.max_batch_prefill_tokens):
        end = min(start + limits.max_batch_prefill_tokens, prompt)
        blocks = ceil_div(end if plan.model.uses_fallback else start, limits.block_size)
        bucket = buckets.fit(Bucket("prefill", end - start, blocks))
        times.append(step_seconds(plan, bucket, buckets.fit_sampling_rows(1).tokens if end == prompt else 0))
    return sum(times) + (plan.parallel.pipeline - 1) * max(times)
