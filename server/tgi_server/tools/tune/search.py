"""The cheapest shapes for a histogram, by dynamic programming.

The token counts are cut into ranges, and each range gets its own ladder of block counts. What none of those
holds is charged for the largest shape, which is always there.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tgi_server.config.config import Config
from tgi_server.planner.buckets import Bucket, most_blocks, multiples
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning.needs import Needs, cost

_LONGEST_LADDER = 8
# The planned shapes count for this share of the work, so that unseen traffic is not left to the largest.
_UNSEEN_SHARE = 0.005


def best_shapes(needs: Needs, plan: Plan, config: Config, count: int) -> list[Bucket]:
    """At most `count`, less the largest prefill and the largest decode, which it leaves out."""
    planned = plan.buckets.prefill + plan.buckets.decode
    weights: dict[Bucket, float] = dict(needs)
    work = sum(cost(need, plan) * steps for need, steps in needs.items())
    for shape in planned:
        largest = (plan.buckets.prefill if shape.kind == "prefill" else plan.buckets.decode)[-1]
        weights[shape] = weights.get(shape, 0) + _UNSEEN_SHARE * work / cost(largest, plan) / len(planned)
    token_multiple, row_multiple = multiples(config, plan.limits)
    prefill = _Search(weights, plan, plan.buckets.prefill[-1], token_multiple, count - 2)
    decode = _Search(weights, plan, plan.buckets.decode[-1], row_multiple, count - 2)
    share = int(np.argmin(prefill.costs + decode.costs[::-1]))
    return sorted({*prefill.shapes(share), *decode.shapes(count - 2 - share)})


class _Search:
    """For one kind of step."""

    def __init__(
        self, weights: Mapping[Bucket, float], plan: Plan, largest: Bucket, multiple: int, budget: int
    ) -> None:
        def allowed(need: Bucket) -> tuple[int, int]:
            tokens = min(ceil_div(need.tokens, multiple) * multiple, largest.tokens)
            return tokens, largest.blocks if plan.device.attends_in_place else min(
                need.blocks, largest.blocks
            )

        own = [(allowed(need), weight) for need, weight in weights.items() if need.kind == largest.kind]
        self._plan, self._largest = plan, largest
        self._tokens, self._blocks = (sorted({sizes[axis] for sizes, _ in own}) for axis in (0, 1))
        counts = np.zeros((len(self._tokens) + 1, len(self._blocks) + 1))
        for (tokens, blocks), weight in own:
            counts[self._tokens.index(tokens) + 1, self._blocks.index(blocks) + 1] += weight
        self._below = counts.cumsum(0).cumsum(1)

        # best[j, n]: for the first j token counts, with at most n shapes.
        best = np.zeros((len(counts), budget + 1))
        self._choices: dict[int, NDArray[Any]] = {}
        for end in range(1, len(counts)):
            ladders = self._ladders(end)[0]
            options = np.full((len(ladders), end, budget + 1), np.inf)
            for size, costs in enumerate(ladders[: budget + 1]):
                options[size, :, size:] = best[:end, : budget + 1 - size] + costs.min(1, keepdims=True)
            flat = options.reshape(-1, budget + 1)
            best[end], self._choices[end] = flat.min(0), flat.argmin(0)
        self.costs = best[-1]

    def shapes(self, count: int) -> list[Bucket]:
        shapes, end = [], len(self._tokens)
        while end:
            size, start = divmod(int(self._choices[end][count]), end)
            costs, earlier = self._ladders(end)
            place = int(costs[size][start].argmin())
            for rung in reversed(range(size)):
                shapes += [self._shape(end, place)] if place else []
                place = int(earlier[rung][start, place])
            end, count = start, count - size
        return [shape for shape in shapes if shape != self._largest]

    def _ladders(self, end: int) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """For each length of ladder, start of the range and top rung: the cost, and the rung before."""
        below = self._below[end] - self._below[:end]
        places = np.arange(below.shape[1])
        prices = np.array([cost(self._shape(end, place), self._plan) if place else 0 for place in places])
        rungs = np.where(places[:, None] <= places, (below[:, None] - below[:, :, None]) * prices, np.inf)
        rest = (below[:, -1:] - below) * cost(self._largest, self._plan)
        covered = np.where(places == 0, 0, np.inf) + np.zeros_like(below)
        costs, earlier = [covered + rest], []
        for _ in range(min(_LONGEST_LADDER, len(self._blocks))):
            options = covered[:, :, None] + rungs
            covered = options.min(1)
            costs.append(covered + rest)
            earlier.append(options.argmin(1))
        return costs, earlier

    def _shape(self, end: int, place: int) -> Bucket:
        shape = Bucket(self._largest.kind, self._tokens[end - 1], self._blocks[place - 1])
        if shape.kind == "prefill":
            return shape
        return Bucket("decode", shape.tokens, min(shape.blocks, most_blocks(self._plan.limits, shape.tokens)))
