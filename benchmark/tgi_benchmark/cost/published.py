"""Sets the cost model's estimates beside the throughput that Intel has published for Gaudi software 1.18."""

from typing import NamedTuple

from tgi_server.engine.packing import Packed
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan


class Published(NamedTuple):
    """One run of a fixed batch in FP8, from Intel's "Model Performance Data" pages."""

    card: str
    cards: int
    input_tokens: int
    output_tokens: int
    batch_size: int
    tokens_per_second: int


# By the layers and the hidden size of Llama 3.1 8B and 70B.
PUBLISHED = {
    (32, 4096): [
        Published("Gaudi 2", 1, 128, 2048, 289, 11138),
        Published("Gaudi 2", 1, 2048, 128, 179, 2028),
        Published("Gaudi 2", 1, 2048, 2048, 155, 5511),
        Published("Gaudi 3", 1, 128, 2048, 768, 18830),
        Published("Gaudi 3", 1, 2048, 128, 256, 2652),
        Published("Gaudi 3", 1, 2048, 2048, 364, 7405),
    ],
    (80, 8192): [
        Published("Gaudi 3", 2, 2048, 128, 223, 497),
        Published("Gaudi 3", 2, 2048, 2048, 175, 2588),
        Published("Gaudi 3", 8, 2048, 128, 400, 1600),
        Published("Gaudi 3", 8, 2048, 2048, 600, 8946),
    ],
}


def fixed_batch_throughput(plan: Plan, run: Published, packing: type[Packed] | None) -> float:
    """Returns the modelled output tokens a second of a run, whose batch shrinks to what the cache holds.

    Without a `packing`, nothing is padded, gathered or masked.
    """
    size, buckets = plan.limits.block_size, BucketManager.all_warm(plan)
    rows = min(
        run.batch_size, plan.limits.num_kv_blocks // ceil_div(run.input_tokens + run.output_tokens, size)
    )

    def seconds(step: Bucket, sampled_rows: int) -> float:
        steps = step, Bucket("sample", sampled_rows)
        return sum(plan.cost.seconds(buckets.fit(each) if packing else each) for each in steps)

    prompts = plan.limits.max_batch_prefill_tokens // run.input_tokens
    prompts = min(prompts, packing(plan, buckets).max_prompts) if packing else prompts
    is_masked = packing is not None and prompts > 1
    total = rows / prompts * seconds(Bucket("prefill", prompts * run.input_tokens, int(is_masked)), prompts)
    for context in range(run.input_tokens + 1, run.input_tokens + run.output_tokens):
        blocks = rows * ceil_div(context, size)
        total += seconds(Bucket("decode", rows, blocks, sliced=blocks), rows)
    return rows * run.output_tokens / total
