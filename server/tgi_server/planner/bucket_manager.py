"""The order of warmup, and the padding rule: work runs on the smallest warm shape that holds it."""

from bisect import insort

from tgi_server.planner.buckets import Bucket, BucketKind, Buckets
from tgi_server.planner.limits import ceil_div

_TYPICAL_ROWS = 16
_TYPICAL_PROMPT = 64


class BucketManager:
    def __init__(self, buckets: Buckets) -> None:
        self._buckets = buckets
        self._warm: dict[BucketKind, list[Bucket]] = {"prefill": [], "decode": [], "sample": []}
        self.total = len(buckets.all)
        self.essential = _essential_shapes(buckets)
        # Small shapes are the quickest to warm, and lose the most when they are padded up.
        finer = sorted(set(buckets.all) - set(self.essential), key=lambda shape: (shape.tokens, shape))
        self.cold = [*self.essential, *finer]

    @classmethod
    def all_warm(cls, buckets: Buckets) -> "BucketManager":
        shapes = cls(buckets)
        for shape in list(shapes.cold):
            shapes.mark_warm(shape)
        return shapes

    @property
    def progress(self) -> float:
        return 1 - len(self.cold) / self.total

    def mark_warm(self, shape: Bucket) -> None:
        self.cold.remove(shape)
        insort(self._warm[shape.kind], shape)

    def fit(self, kind: BucketKind, tokens: int, blocks: int = 0) -> Bucket:
        if (shape := self.find(kind, tokens, blocks)) is None:
            raise LookupError(f"No warm shape holds {Bucket(kind, tokens, blocks)}")
        return shape

    def find(self, kind: BucketKind, tokens: int, blocks: int) -> Bucket | None:
        for shape in self._warm[kind]:
            if shape.tokens >= tokens and shape.blocks >= blocks:
                return shape
        return None

    def fit_prompt_rows(self, rows: int) -> Bucket:
        """For the head, after a prefill. More rows than any shape holds take several turns."""
        multiple = self._buckets.prompt_rows_multiple
        return self.fit("sample", min(ceil_div(rows, multiple) * multiple, self._buckets.sample[-1].tokens))


def _essential_shapes(buckets: Buckets) -> list[Bucket]:
    """The largest, which cover every step and prove the memory plan; then a few for light load."""

    def widest(shapes: tuple[Bucket, ...], tokens: int) -> Bucket:
        size = next((shape.tokens for shape in shapes if shape.tokens >= tokens), shapes[-1].tokens)
        return max(shape for shape in shapes if shape.tokens == size)

    shapes = [buckets.prefill[-1], buckets.decode[-1], buckets.sample[-1]]
    for rows in (1, _TYPICAL_ROWS):
        shapes += [widest(buckets.decode, rows), widest(buckets.sample, rows)]
    shapes.append(widest(buckets.prefill, _TYPICAL_PROMPT))
    return list(dict.fromkeys(shapes))
