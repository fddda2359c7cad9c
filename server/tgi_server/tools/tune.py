"""`plan --tune` finds the cheapest buckets for the recorded step sizes, by dynamic programming.

The token counts are split into ranges, and each range gets its own series of block counts. A step that none
of those buckets holds is charged for the largest bucket, which always exists.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import product
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from tgi_server.config.config import Config
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import (
    GATHERED_SHARES,
    MAX_MODEL_BUCKETS,
    SHARED_TOKENS,
    Bucket,
    Buckets,
    bucket_multiples,
    decode_bucket,
    has_manual_buckets,
    max_context_blocks,
    replace_buckets,
    sorted_buckets,
)
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning import StepHistogram, TuningStore
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_MAX_BLOCK_COUNTS = 8  # for one token count
# The planned buckets count for this fraction of the work, so that traffic which was never recorded does not
# all fall to the largest bucket.
_UNSEEN_FRACTION = 0.005

_Sharing = tuple[float, int]  # a decode bucket's gathered share and its shared tokens


def best_buckets(histogram: StepHistogram, plan: Plan, config: Config, count: int) -> list[Bucket]:
    """Returns up to `count` - 2 buckets, leaving two for the largest prefill and the largest decode."""
    planned, largest = plan.buckets.prefill + plan.buckets.decode, _largest_buckets(plan.buckets)
    weights = Counter[Bucket]()
    for step, times in histogram.items():
        weights[_clamped(step, largest[step.kind])] += times
    work = sum(plan.cost.seconds(step) * times for step, times in weights.items())
    unseen = {
        kind: _UNSEEN_FRACTION * work / plan.cost.seconds(each) / len(planned)
        for kind, each in largest.items()
    }
    # Each kind of step, and each way of reading common prefixes, has a search of its own.
    classes: dict[tuple[str, _Sharing], dict[Bucket, float]] = defaultdict(lambda: defaultdict(float))
    for step, weight in (*weights.items(), *((bucket, unseen[bucket.kind]) for bucket in planned)):
        classes[step.kind, _sharing(step, plan)][step] += weight
    multiples = dict(zip(largest, bucket_multiples(config, plan.limits), strict=True))
    searches = [
        _Search(steps, plan, largest[kind], multiples[kind], sharing, count - 2)
        for (kind, sharing), steps in classes.items()
    ]
    # The searches' costs fall unevenly, so the buckets are divided among them by dynamic programming too.
    best: list[tuple[float, tuple[int, ...]]] = [(0.0, ())] * (count - 1)
    for search in searches:
        best = [
            min(
                (best[total - own][0] + search.costs[own], (*best[total - own][1], own))
                for own in range(total + 1)
            )
            for total in range(count - 1)
        ]
    pairs = zip(searches, best[-1][1], strict=True)
    return list(sorted_buckets({bucket for search, own in pairs for bucket in search.buckets(own)}))


def _largest_buckets(buckets: Buckets) -> dict[str, Bucket]:
    return {"prefill": buckets.prefill[-1], "decode": buckets.decode[-1]}


def _clamped(step: Bucket, largest: Bucket) -> Bucket:
    """Returns a step within today's limits, since it may have been recorded under others."""
    blocks = min(step.blocks, largest.blocks)
    return Bucket(
        step.kind, min(step.tokens, largest.tokens), blocks, max(blocks - step.gathered, 0), step.shared
    )


def _sharing(step: Bucket, plan: Plan) -> _Sharing:
    """Returns the first sharing with which a bucket of the step's size holds it."""
    options = product(GATHERED_SHARES, SHARED_TOKENS) if step.kind == "decode" else ()
    return next(
        (each for each in options if decode_bucket(step.tokens, step.blocks, plan.limits, *each).holds(step)),
        (1, 0),
    )


class _Search:
    """The search for one class of steps. `costs[n]` is the lowest cost with at most n buckets."""

    def __init__(
        self,
        weights: Mapping[Bucket, float],
        plan: Plan,
        largest: Bucket,
        multiple: int,
        sharing: _Sharing,
        max_buckets: int,
    ) -> None:
        def padded_size(step: Bucket) -> tuple[int, int]:
            tokens = min(ceil_div(step.tokens, multiple) * multiple, largest.tokens)
            blocks = largest.blocks if plan.device.attends_in_place else step.blocks
            return tokens, blocks

        steps_of_kind = [(padded_size(step), weight) for step, weight in weights.items()]
        self._plan, self._largest, self._sharing = plan, largest, sharing
        self._tokens, self._blocks = (sorted({sizes[axis] for sizes, _ in steps_of_kind}) for axis in (0, 1))
        counts = np.zeros((len(self._tokens) + 1, len(self._blocks) + 1))
        for (tokens, blocks), weight in steps_of_kind:
            counts[self._tokens.index(tokens) + 1, self._blocks.index(blocks) + 1] += weight
        self._cumulative = counts.cumsum(0).cumsum(1)

        # best[j, n] is the lowest cost of the first j token counts, with at most n buckets.
        best = np.zeros((len(counts), max_buckets + 1))
        self._choices: dict[int, NDArray[Any]] = {}
        for end in range(1, len(counts)):
            series_costs = self._series_costs(end)[0]
            options = np.full((len(series_costs), end, max_buckets + 1), np.inf)
            for size, costs in enumerate(series_costs[: max_buckets + 1]):
                options[size, :, size:] = best[:end, : max_buckets + 1 - size] + costs.min(1, keepdims=True)
            flat = options.reshape(-1, max_buckets + 1)
            best[end], self._choices[end] = flat.min(0), flat.argmin(0)
        self.costs = best[-1]

    def buckets(self, count: int) -> list[Bucket]:
        """Returns the buckets that achieve `costs[count]`."""
        buckets, end = [], len(self._tokens)
        while end:
            size, start = divmod(int(self._choices[end][count]), end)
            costs, previous = self._series_costs(end)
            column = int(costs[size][start].argmin())
            for position in reversed(range(size)):
                buckets += [self._bucket(end, column)] if column else []
                column = int(previous[position][start, column])
            end, count = start, count - size
        return [bucket for bucket in buckets if bucket != self._largest]

    def _series_costs(self, end: int) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        """Returns the costs of the ranges of token counts that end at `end`, and their back pointers.

        Both are indexed by [buckets in the series][start of the range, column of the series' largest block
        count]. Column 0 stands for no bucket. A back pointer is the column of the next smaller block count.
        """
        cumulative = self._cumulative[end] - self._cumulative[:end]
        columns = np.arange(cumulative.shape[1])
        prices = np.array(
            [self._plan.cost.seconds(self._bucket(end, column)) if column else 0 for column in columns]
        )
        bucket_costs = np.where(
            columns[:, None] <= columns, (cumulative[:, None] - cumulative[:, :, None]) * prices, np.inf
        )
        uncovered = (cumulative[:, -1:] - cumulative) * self._plan.cost.seconds(self._largest)
        covered = np.where(columns == 0, 0, np.inf) + np.zeros_like(cumulative)
        costs, previous = [covered + uncovered], []
        for _ in range(min(_MAX_BLOCK_COUNTS, len(self._blocks))):
            options = covered[:, :, None] + bucket_costs
            covered = options.min(1)
            costs.append(covered + uncovered)
            previous.append(options.argmin(1))
        return costs, previous

    def _bucket(self, end: int, column: int) -> Bucket:
        kind, tokens, blocks = self._largest.kind, self._tokens[end - 1], self._blocks[column - 1]
        if kind == "prefill":
            return Bucket(kind, tokens, blocks)
        limits = self._plan.limits
        return decode_bucket(
            tokens, min(max(blocks, 1), max_context_blocks(limits, tokens)), limits, *self._sharing
        )


def tune(plan: Plan, config: Config, count: int) -> Plan:
    """Stores the best `count` buckets for the recorded traffic, and returns the untuned `plan` with them."""
    if not 2 <= count <= MAX_MODEL_BUCKETS:
        raise ConfigError(f"--tune takes a number of buckets from 2 to {MAX_MODEL_BUCKETS}; got {count}.")
    if not plan.generates:
        raise ConfigError("--tune cannot be honoured for a pooling model: give --prefill-buckets instead.")
    if plan.model.uses_fallback or has_manual_buckets(config):
        raise ConfigError("--tune cannot be honoured for the fallback runner, or with manually set buckets.")
    store = TuningStore(config, plan)
    try:
        if not (histogram := StepHistogram(dict(store.read().needs))):
            raise ConfigError(
                f"There is no histogram at {store.path}: serve some traffic first, with this model, device, "
                "--compile-cache, --block-size and bucket variables."
            )
        best = best_buckets(histogram, plan, config, count)
        with store.edit() as record:
            record.tuned = best
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"{store.path} cannot be used ({error}): make it writable, or delete it.") from None
    tuned = replace_buckets(plan.buckets, best, plan.limits)
    logger.info(
        "Padding was about %.1f%% of the work of %d steps on the planned buckets, and is %.1f%% on these. "
        "The next launch uses them.",
        *(
            100 * padding_fraction(histogram, plan.buckets, plan),
            histogram.total(),
            100 * padding_fraction(histogram, tuned, plan),
        ),
    )
    return replace(plan, buckets=tuned)


def padding_fraction(histogram: StepHistogram, buckets: Buckets, plan: Plan) -> float:
    """Returns the fraction of the histogram's cost on `buckets` that is padding."""
    manager, largest = BucketManager.all_warm(replace(plan, buckets=buckets)), _largest_buckets(buckets)
    useful = spent = 0.0
    for step, count in histogram.items():
        clamped = _clamped(step, largest[step.kind])
        useful += count * plan.cost.seconds(clamped)
        spent += count * manager.seconds[manager.find(clamped) or largest[step.kind]]
    return 1 - useful / spent
