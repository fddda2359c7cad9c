"""Where each block of the pool lies in a rank's cache, and the compaction that lets decode slice it."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from tgi_server.layers.attention.token_layout import Ints, TokenLayout, shared_columns
from tgi_server.planner.attention_shapes import block_list
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import KVCacheSpec

# Copies the blocks at the first places to the second places, in every layer of a group.
CopyBlocks = Callable[[Ints, Ints], None]

_FREE = -1


class BlockPlacement:
    """Maps one layer group's block ids to places in the cache. The scheduler knows only the ids.

    A block moves only into a free place, and the map changes only afterwards, so a failed copy loses nothing.
    """

    def __init__(self, group: KVCacheSpec, limits: Limits, copy: CopyBlocks) -> None:
        self._group = group
        self._limits = limits
        self._copy = copy
        # By block id. The last is the spare block's, so that is where `NULL_BLOCK` leads.
        self.places = np.arange(limits.pool_blocks(group) + 1, dtype=np.int32)
        self._block_at = np.concatenate([self.places, np.full(limits.compaction_blocks, _FREE)])

    def place(self, bucket: Bucket, layout: TokenLayout, block_table: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns the places of a step's blocks, after moving enough of them into the bucket's slice."""
        sliced, gathered, shared = block_list(bucket, self._group, self._limits)
        if sliced:
            owners, indices = layout.visible_blocks(bucket.kind, self._group, self._limits.block_size)
            visible = block_table[layout.table_starts[owners] + indices]
            self._compact(
                visible[shared_columns(visible, shared) < 0] if shared else visible, sliced, gathered
            )
        return self.places[block_table]

    def _compact(self, listed: NDArray[np.int32], sliced: int, gathered: int) -> None:
        is_listed = np.zeros(len(self._block_at), bool)
        is_listed[self.places[listed]] = True
        while len(listed) - np.count_nonzero(is_listed[:sliced]) > gathered:
            # The farthest blocks go to the nearest places, which keeps them inside smaller slices too.
            sources, targets = (
                sliced + np.flatnonzero(is_listed[sliced:])[::-1],
                np.flatnonzero(~is_listed[:sliced]),
            )
            if not (count := min(len(sources), len(targets), self._limits.compaction_blocks)):
                raise ValueError(f"{len(listed)} blocks do not fit {sliced} sliced and {gathered} gathered.")
            sources, targets = sources[:count], targets[:count]
            if len(taken := targets[self._block_at[targets] != _FREE]):
                free = np.setdiff1d(np.flatnonzero(self._block_at == _FREE), targets)
                self._move(taken, free[len(free) - len(taken) :])
            self._move(sources, targets)
            is_listed[sources], is_listed[targets] = False, True

    def _move(self, sources: Ints, targets: Ints) -> None:
        self._copy(sources, targets)
        blocks = self._block_at[sources]
        self.places[blocks], self._block_at[targets], self._block_at[sources] = targets, blocks, _FREE
