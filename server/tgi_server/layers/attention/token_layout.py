"""A step's chunks as flat arrays, so that attention metadata is built with no Python loop over tokens."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_server.engine.step import Chunk
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.specs import KVCacheSpec

Ints = NDArray[np.int64]


class TokenLayout(NamedTuple):
    """Where each token of a step belongs."""

    starts: Ints  # for each chunk, the position of its first token
    lengths: Ints  # for each chunk
    table_starts: Ints  # for each chunk, where its blocks begin in a flattened block table
    owners: Ints  # for each token, the index of its chunk
    positions: Ints  # for each token, its position in its request
    last_visible: Ints  # for each token, that position, or the last of its image's in the chunk

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "TokenLayout":
        starts = np.array([chunk.start for chunk in chunks], np.int64)
        num_blocks = np.array([len(chunk.block_tables[0]) for chunk in chunks], np.int64)
        lengths = np.array([len(chunk.token_ids) for chunk in chunks], np.int64)
        owners, offsets = enumerate_runs(lengths)
        positions = starts[owners] + offsets
        last_visible = positions.copy()
        for index, part in [(index, part) for index, chunk in enumerate(chunks) for part in chunk.images]:
            rows = np.searchsorted(owners, index) + np.array(part.offsets)
            last_visible[rows] = positions[rows[-1]]
        return cls(starts, lengths, num_blocks.cumsum() - num_blocks, owners, positions, last_visible)

    def context_ends(self, kind: BucketKind) -> Ints:
        """Returns where each chunk's cached context ends. A decode step reads its own tokens back too."""
        return self.starts + self.lengths * (kind == "decode")

    def visible_blocks(self, kind: BucketKind, group: KVCacheSpec, block_size: int) -> tuple[Ints, Ints]:
        """Lists the cached blocks that the chunks attend to, as the chunk and the index in its table."""
        firsts = np.maximum(group.window_start(self.starts), 0) // block_size
        owners, offsets = enumerate_runs(-(-self.context_ends(kind) // block_size) - firsts)
        return owners, firsts[owners] + offsets


def flat_block_table(chunks: Sequence[Chunk], group: int) -> NDArray[np.int32]:
    """Returns the chunks' block tables for one layer group, one after another."""
    return np.fromiter(chain.from_iterable([chunk.block_tables[group] for chunk in chunks]), np.int32)


def shared_columns(block_ids: NDArray[np.int32], count: int) -> Ints:
    """Ranks the `count` blocks that are listed most often, and returns each entry's rank, or else -1.

    Ties go by the order of the list, so the result is the same for the blocks' ids and for their places.
    """
    entries, readers = np.arange(len(block_ids)), np.bincount(block_ids)
    firsts, ranks = np.full(len(readers), len(entries)), np.full(len(readers), -1)
    np.minimum.at(firsts, block_ids, entries)
    distinct = block_ids[firsts[block_ids] == entries]
    chosen = distinct[np.argsort(-readers[distinct], kind="stable")[:count]]
    ranks[chosen] = np.arange(len(chosen))
    return ranks[block_ids]


def enumerate_runs(lengths: Sequence[int] | Ints) -> tuple[Ints, Ints]:
    """For consecutive runs of these lengths, returns each element's run and its offset within that run."""
    counts = np.array(lengths, np.int64)
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]


def padded(values: Sequence[int] | NDArray[np.integer], length: int, padding: int) -> NDArray[np.int32]:
    array = np.full(length, padding, np.int32)
    array[: len(values)] = values
    return array
