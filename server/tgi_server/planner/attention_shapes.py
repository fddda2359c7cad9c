"""The tensor sizes of flat attention in one bucket, which the backend runs and the planner prices."""

from typing import NamedTuple

from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits, ceil_div
from tgi_server.planner.specs import KVCacheSpec

# FusedSDPA gives NaN for a mask of 2 GiB. This many query-key pairs take 1 GiB in float32.
MAX_TILE_PAIRS = 2**28
# A prefill widens each head by this. Its sink takes two columns, and fused operators want multiples of 8.
SINK_COLUMNS = 8
# A prefill step lists the windows of this many prompts, unless their contexts are shorter than a window.
_PREFILL_WINDOWS = 2


class BlockList(NamedTuple):
    """How many blocks of one layer group a step reads."""

    sliced: int  # from the start of the cache, where they lie
    gathered: int  # by index, through a copy
    shared: int  # apart from the list, once for all the rows


class QueryTiles(NamedTuple):
    """A prefill attends one tile of queries at a time, and each tile skips the keys that come after it."""

    ends: tuple[int, ...]  # where each tile ends among the step's tokens
    context: int  # the cached tokens that come before the step's own keys
    is_causal: bool  # there is one tile, and it needs no mask
    lookahead: int = 0  # the keys after its end that a tile needs even so

    @property
    def planes(self) -> list[tuple[int, int]]:
        """The queries and the keys of each tile."""
        keys = [min(end + self.lookahead, self.ends[-1]) for end in self.ends[:-1]] + [self.ends[-1]]
        tiles = zip((0, *self.ends), self.ends, keys)  # noqa: B905
        return [(end - start, self.context + own_keys) for start, end, own_keys in tiles]


def block_list(bucket: Bucket, group: KVCacheSpec, limits: Limits) -> BlockList:
    """Returns the bucket's blocks for a layer group. With a sliding window, the list is shorter."""
    listed = bucket.blocks
    if (visible := limits.visible_blocks(group)) < limits.max_blocks_per_request:
        listed = min(listed, visible * (bucket.tokens if bucket.kind == "decode" else _PREFILL_WINDOWS))
    sliced = min(max(listed - bucket.gathered, 0), limits.pool_blocks(group))
    return BlockList(sliced, listed - sliced, min(bucket.shared, visible))


def query_tiles(bucket: Bucket, group: KVCacheSpec, limits: Limits, keeps_scores: bool) -> QueryTiles:
    """Cuts a prefill into equal tiles. With `keeps_scores`, attention holds a plane for each head."""
    tokens, context = bucket.tokens, block_list(bucket, group, limits).gathered * limits.block_size
    planes = group.heads if keeps_scores or group.changes_scores else 1
    pairs_of_a_query = planes * (context + tokens)
    # torch.compile traces this on symbolic sizes, and would fix them at the `range` below.
    is_one_tile = tokens * pairs_of_a_query <= MAX_TILE_PAIRS
    is_plain = (
        not context
        and not group.changes_scores
        and not group.lookahead
        and (group.window or tokens) >= tokens
    )
    if is_plain and (not keeps_scores or is_one_tile):
        return QueryTiles((tokens,), 0, is_causal=True)
    if is_one_tile:
        return QueryTiles((tokens,), context, is_causal=False)
    size = ceil_div(tokens, ceil_div(tokens, max(MAX_TILE_PAIRS // pairs_of_a_query, 1)))
    return QueryTiles(
        (*range(size, tokens, size), tokens), context, is_causal=False, lookahead=group.lookahead
    )
