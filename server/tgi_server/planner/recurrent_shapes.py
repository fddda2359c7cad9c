"""The tensor sizes of recurrent layers in one bucket, which the layers run and the planner prices."""

from typing import NamedTuple

from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import ceil_div

# The most prompts in a prefill step of a model with recurrent layers. Each adds a tile to every scan.
MAX_RECURRENT_PROMPTS = 4
SPARE_STATES = 2  # one that padding writes to, and one of zeros
_SHORT_TILE, _LONG_TILE, _LONG_TILES_FROM = 16, 64, 256


class ScanShape(NamedTuple):
    """A prefill's scan computes within each tile of tokens at once, and carries the state between tiles."""

    tiles: int
    length: int


def state_rows(bucket: Bucket) -> int:
    """Returns how many requests' states a step has room for."""
    if bucket.kind == "decode":
        return bucket.tokens
    return MAX_RECURRENT_PROMPTS if bucket.blocks else 1


def scan_shape(bucket: Bucket) -> ScanShape:
    length = _LONG_TILE if bucket.tokens >= _LONG_TILES_FROM else _SHORT_TILE
    return ScanShape(ceil_div(bucket.tokens, length) + state_rows(bucket) - 1, length)
