"""The indices with which a step's recurrent layers keep its requests apart.

Each chunk of the step reads one entry of the state pool, and writes one. After the entries that requests use
come one that padding writes to, and one that stays zero, from which every prompt starts.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.step import NO_STATE, Chunk
from tgi_server.layers.attention.token_layout import Ints, enumerate_runs, padded
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.recurrent_shapes import scan_shape, state_rows
from tgi_server.planner.specs import StateSpec

# The recurrent layers' part of an `InputBatch`: integer tensors by the names in `StateLayout.sizes`.
StateMetadata = Mapping[str, Tensor]


class StateLayout:
    """Gives the sizes of a bucket's `StateMetadata`, and fills it on the host."""

    def __init__(self, states: Sequence[StateSpec], num_states: int) -> None:
        self._histories = sorted({state.shape[0] for state in states if state.kind == "convolution"})
        self._has_scan = any(state.kind == "scan" for state in states)
        self._spare, self._zero = num_states, num_states + 1

    def sizes(self, bucket: Bucket) -> dict[str, int]:
        rows = state_rows(bucket)
        sizes = {"sources": rows, "targets": rows}
        for history in self._histories:
            sizes[f"taps_{history}"], sizes[f"kept_{history}"] = (history + 1) * bucket.tokens, rows * history
        if self._has_scan and bucket.kind == "prefill":
            tiles, length = scan_shape(bucket)
            sizes.update(tile_tokens=tiles * length, token_places=bucket.tokens)
            sizes.update(tile_sources=tiles, is_first_tile=tiles, last_tiles=rows)
        return sizes

    def build(self, bucket: Bucket, chunks: Sequence[Chunk]) -> dict[str, NDArray[np.int32]]:
        rows, counts = state_rows(bucket), np.array([len(chunk.token_ids) for chunk in chunks], np.int64)
        (owners, offsets), starts = enumerate_runs(counts), counts.cumsum() - counts
        sources = [self._zero if chunk.state_source == NO_STATE else chunk.state_source for chunk in chunks]
        targets = [self._spare if chunk.state_target == NO_STATE else chunk.state_target for chunk in chunks]
        arrays = {"sources": padded(sources, rows, self._zero), "targets": padded(targets, rows, self._spare)}
        for history in self._histories:
            rows_of = partial(_input_rows, rows * history + starts, history)
            taps = [padded(rows_of(owners, offsets + tap), bucket.tokens, 0) for tap in range(-history, 1)]
            last = rows_of(np.arange(len(chunks))[:, None], counts[:, None] + np.arange(-history, 0))
            arrays[f"taps_{history}"] = np.concatenate(taps)
            arrays[f"kept_{history}"] = padded(last.ravel(), rows * history, 0)
        if self._has_scan and bucket.kind == "prefill":
            # Each chunk begins a new tile, so that no tile holds two requests.
            tiles, length = scan_shape(bucket)
            tile_counts = -(-counts // length)
            tile_owners, tile_offsets = enumerate_runs(tile_counts)
            places = (tile_counts.cumsum() - tile_counts)[owners] * length + offsets
            arrays["tile_tokens"] = np.full(tiles * length, bucket.tokens, np.int32)
            arrays["tile_tokens"][places] = np.arange(len(places))
            arrays["token_places"] = padded(places, bucket.tokens, 0)
            arrays["tile_sources"] = padded(arrays["sources"][tile_owners], tiles, self._zero)
            arrays["is_first_tile"] = padded((tile_offsets == 0).astype(np.int32), tiles, 1)
            arrays["last_tiles"] = padded(tile_counts.cumsum() - 1, rows, 0)
        return arrays


def _input_rows(starts: Ints, history: int, chunks: Ints, offsets: Ints) -> Ints:
    """Returns a convolution's rows for these tokens. All the chunks' earlier inputs come first."""
    return np.where(offsets < 0, (chunks + 1) * history, starts[chunks]) + offsets
