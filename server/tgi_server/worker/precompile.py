"""Ranks that run the same code divide its compilation among themselves, through their common cache."""

from tgi_server.config.parallel import RankInfo
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import Plan


def precompile_schedule(plan: Plan, rank_info: RankInfo) -> dict[Bucket, list[Bucket]]:
    """Returns, for some buckets of the warmup order, what this rank compiles alone just before them.

    The order is cut into groups with one bucket for each rank of the same stage. Each rank compiles its own
    bucket of a group first, and then finds the others in the compile cache.
    """
    layout = rank_info.parallel
    if (peers := layout.tensor * layout.data) == 1:
        return {}
    has_head = rank_info.pipeline_rank == layout.pipeline - 1
    order = [bucket for bucket in BucketManager(plan).cold if has_head or bucket.kind != "sample"]
    index = rank_info.replica * layout.tensor + rank_info.tensor_rank
    return {order[at]: order[at : at + peers][index : index + 1] for at in range(0, len(order), peers)}
