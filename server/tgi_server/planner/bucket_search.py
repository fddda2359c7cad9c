"""The greedy search for the buckets that lose the least time to padding."""

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping

from tgi_server.planner.buckets import Bucket

# A step's loss is the square of its padded time over its own, so that the worst steps count the most.
_LOSS_EXPONENT = 2


def best_additions(
    weights: Mapping[Bucket, float],
    seconds: Mapping[Bucket, float],
    chosen: Collection[Bucket],
    count: int,
    worst_ratio: float,
    min_saving: float = 0,
) -> list[Bucket]:
    """Returns up to `count` more buckets, each of them the one that then reduces the loss the most.

    `weights` says how much each size of step counts, and those sizes are also the candidates. Beyond
    `worst_ratio` a step's loss stays the same, so a bucket affects only steps of about its own size.
    """
    # Below, a step or a bucket is its index in this list.
    steps = sorted(weights, key=lambda step: (step.kind, step.drafts, seconds[step], step))
    keys = [((step.kind, step.drafts), seconds[step]) for step in steps]
    sizes = [(step.tokens, step.blocks, step.gathered, step.shared) for step in steps]
    own = [seconds[step] ** _LOSS_EXPONENT for step in steps]
    scales = [weights[step] / power for step, power in zip(steps, own, strict=True)]
    padded = [power * worst_ratio**_LOSS_EXPONENT for power in own]  # on the buckets chosen so far
    held = [
        [
            step
            for step in range(bisect_left(keys, (kind, time / worst_ratio)), bisect_right(keys, (kind, time)))
            if (size := sizes[step])[1] <= blocks
            and size[0] <= tokens
            and size[2] <= gathered
            and size[3] <= shared
        ]
        for (kind, time), (tokens, blocks, gathered, shared) in zip(keys, sizes, strict=True)
    ]

    def saving(bucket: int) -> float:
        power = own[bucket]
        return sum([scales[step] * (padded[step] - power) for step in held[bucket] if padded[step] > power])

    def choose(bucket: int) -> Bucket:
        for step in held[bucket]:
            padded[step] = min(padded[step], own[bucket])
        return steps[bucket]

    for bucket in chosen:
        choose(steps.index(bucket))
    additions: list[Bucket] = []
    # A saving can only shrink, so the first of the queue is the best of all once it is up to date.
    queue = sorted((-saving(index), index) for index, step in enumerate(steps) if step not in chosen)
    while queue and len(additions) < count:
        _, index = heapq.heappop(queue)
        if (entry := (-saving(index), index)) > (queue[0] if queue else entry):
            heapq.heappush(queue, entry)
        elif -entry[0] < min_saving:
            break
        else:
            additions.append(choose(index))
    return additions
