"""Tracks which buckets are warm, and chooses the bucket that a step is padded to."""

from bisect import insort

from tgi_server.planner.buckets import Bucket, BucketKind, Buckets
from tgi_server.planner.limits import ceil_div

_TYPICAL_ROWS = 16
_TYPICAL_PROMPT = 64


class BucketManager:
    """Orders the buckets for warmup, and pads each step to the smallest warm bucket that holds it.

    `cold` lists the buckets that are still to be warmed, in order. It starts with `essential`, which must be
    warm before the first request.
    """

    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._warm: dict[BucketKind, list[Bucket]] = {"prefill": [], "decode": [], "sample": []}
        self.total = len(buckets.all)
        self.essential = _essential_buckets(buckets)
        # Small buckets come first: they are the quickest to warm, and small steps lose the most to padding.
        others = sorted(set(buckets.all) - set(self.essential), key=lambda bucket: (bucket.tokens, bucket))
        self.cold = [*self.essential, *others]

    @classmethod
    def all_warm(cls, buckets: Buckets) -> "BucketManager":
        manager = cls(buckets)
        for bucket in list(manager.cold):
            manager.mark_warm(bucket)
        return manager

    @property
    def progress(self) -> float:
        return 1 - len(self.cold) / self.total

    def mark_warm(self, bucket: Bucket) -> None:
        self.cold.remove(bucket)
        insort(self._warm[bucket.kind], bucket)

    def fit(self, kind: BucketKind, tokens: int, blocks: int = 0) -> Bucket:
        """Returns the smallest warm bucket that holds the step. Raises LookupError if there is none."""
        if (bucket := self.find(kind, tokens, blocks)) is None:
            raise LookupError(f"No warm bucket holds {Bucket(kind, tokens, blocks)}")
        return bucket

    def find(self, kind: BucketKind, tokens: int, blocks: int) -> Bucket | None:
        for bucket in self._warm[kind]:
            if bucket.tokens >= tokens and bucket.blocks >= blocks:
                return bucket
        return None

    def fit_sampling_rows(self, rows: int) -> Bucket:
        """Returns the sampling bucket for the last rows of a prefill's prompts.

        If no bucket holds `rows`, this returns the largest, and the caller samples in several passes.
        """
        multiple = self._buckets.prompt_rows_multiple
        return self.fit("sample", min(ceil_div(rows, multiple) * multiple, self._buckets.sample[-1].tokens))


def _essential_buckets(buckets: Buckets) -> list[Bucket]:
    """Returns the largest buckets, which hold every step and test the memory plan, and a few small ones."""

    def widest(of_kind: tuple[Bucket, ...], tokens: int) -> Bucket:
        size = next((bucket.tokens for bucket in of_kind if bucket.tokens >= tokens), of_kind[-1].tokens)
        return max(bucket for bucket in of_kind if bucket.tokens == size)

    essential = [buckets.prefill[-1], buckets.decode[-1], buckets.sample[-1]]
    for rows in (1, _TYPICAL_ROWS):
        essential += [widest(buckets.decode, rows), widest(buckets.sample, rows)]
    essential.append(widest(buckets.prefill, _TYPICAL_PROMPT))
    return list(dict.fromkeys(essential))
