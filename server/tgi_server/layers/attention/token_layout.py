"""A step's chunks as flat arrays, so that describing it takes no Python for each token or block."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_server.engine.step import Step

Ints = NDArray[np.int64]


class TokenLayout(NamedTuple):
    starts: Ints  # by chunk, like the next
    table_starts: Ints
    tables: NDArray[np.int32]  # the chunks' block ids, one list after another
    owners: Ints  # by token, like the next: the index of its chunk
    positions: Ints

    @classmethod
    def of(cls, step: Step) -> "TokenLayout":
        chunks = step.chunks
        starts = np.array([chunk.start for chunk in chunks], np.int64)
        listed = np.array([len(chunk.block_ids) for chunk in chunks], np.int64)
        tables = np.fromiter(chain.from_iterable([chunk.block_ids for chunk in chunks]), np.int32)
        owners, places = enumerate_runs([len(chunk.token_ids) for chunk in chunks])
        return cls(starts, listed.cumsum() - listed, tables, owners, starts[owners] + places)


def enumerate_runs(lengths: Sequence[int] | Ints) -> tuple[Ints, Ints]:
    """For each element of runs of these lengths: its run, and its place in that."""
    counts = np.array(lengths, np.int64)
    runs = np.repeat(np.arange(len(counts)), counts)
    return runs, np.arange(len(runs)) - (counts.cumsum() - counts)[runs]
