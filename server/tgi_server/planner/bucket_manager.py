"""Tracks which buckets are warm, and chooses the bucket that a step is padded to."""

from bisect import insort

from tgi_server.planner.bucket_search import best_additions
from tgi_server.planner.buckets import Bucket, BucketKind
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.planner import Plan

# Beside the largest buckets, this many of the most useful are warm before the first request.
_ESSENTIAL_BY_KIND = {"prefill": 1, "decode": 3, "sample": 1}


class BucketManager:
    """Orders the buckets for warmup, and pads each step to the cheapest warm bucket that holds it.

    `cold` lists the buckets that are still to be warmed, in order. It starts with `essential`, which must be
    warm before the first request.
    """

    def __init__(self, plan: Plan) -> None:
        self._buckets = buckets = plan.buckets
        self.seconds = {bucket: plan.cost.seconds(bucket) for bucket in buckets.all}  # estimates
        self._warm: dict[BucketKind, list[Bucket]] = {"prefill": [], "decode": [], "sample": []}
        self.total = len(buckets.all)
        largest, others = _warmup_order(self.seconds) if self.seconds else ([], [])
        self.essential = largest
        for kind, count in _ESSENTIAL_BY_KIND.items():
            self.essential += [bucket for bucket in others if bucket.kind == kind][:count]
        self.cold = list(dict.fromkeys([*self.essential, *others]))

    @classmethod
    def all_warm(cls, plan: Plan) -> "BucketManager":
        manager = cls(plan)
        for bucket in list(manager.cold):
            manager.mark_warm(bucket)
        return manager

    def mark_warm(self, bucket: Bucket) -> None:
        self.cold.remove(bucket)
        insort(self._warm[bucket.kind], bucket, key=lambda each: (self.seconds[each], each))

    def warm(self, kind: BucketKind) -> list[Bucket]:
        """Returns the warm buckets of a kind, the cheapest first."""
        return self._warm[kind]

    def fit(self, step: Bucket) -> Bucket:
        """Returns the cheapest warm bucket that holds a step of this size, or raises a LookupError."""
        if (bucket := self.find(step)) is None:
            raise LookupError(f"No warm bucket holds {step}")
        return bucket

    def find(self, step: Bucket) -> Bucket | None:
        for bucket in self._warm[step.kind]:
            if bucket.holds(step):
                return bucket
        return None

    def fit_sampling_rows(self, rows: int) -> Bucket:
        """Returns the sampling bucket for the last rows of a prefill's prompts.

        If no bucket holds `rows`, this returns the largest, and the caller samples in several passes.
        """
        multiple, most = self._buckets.prompt_rows_multiple, self._buckets.sample[-1].tokens
        return self.fit(Bucket("sample", min(ceil_div(rows, multiple) * multiple, most)))


def _warmup_order(seconds: dict[Bucket, float]) -> tuple[list[Bucket], list[Bucket]]:
    """Returns the buckets that no other holds, and then the others, each time the one that saves the most.

    The first are needed to serve every step, and they test the memory plan. The buckets themselves stand for
    the steps that will come, since the plan has the most of them where it expects the most steps.
    """
    largest = [
        step
        for step in seconds
        if not step.shared  # any bucket can list the shared blocks instead
        and not any(
            other.kind == step.kind and other.holds(step) and other != step and not other.shared
            for other in seconds
        )
    ]
    weights, any_ratio = dict.fromkeys(seconds, 1.0), 2 * max(seconds.values()) / min(seconds.values())
    return largest, best_additions(weights, seconds, largest, len(seconds), any_ratio)
