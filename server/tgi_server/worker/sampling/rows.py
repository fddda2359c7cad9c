"""Each sampled row's inputs as one row of floats: its token's place, its slot, its settings and its noise.

The noise is a function of the request's seed and position alone, and is computed on the host.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray

from tgi_server.engine.step import Chunk
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.sampling.logits_processors import PROCESSORS, effective_sampling

# A row that verifies a draft token has its id, and any other has NO_DRAFT.
HIDDEN_ROW, SLOT, DRAFT_ID, IS_RANDOM = range(4)
NO_DRAFT = -1
_EDGES = list(accumulate((len(each.settings(Sampling(), 1)) for each in PROCESSORS), initial=IS_RANDOM + 1))
PROCESSOR_COLUMNS = [slice(start, end) for start, end in pairwise(_EDGES)]
FIRST_NOISE = _EDGES[-1]

_MAX_CHOICES = 256
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def noise_shape(vocab_size: int) -> tuple[int, int]:
    """Returns the levels of a draw, and the choices at each. A token id is drawn one digit at a time."""
    levels = 2
    while _MAX_CHOICES**levels < vocab_size:
        levels += 1
    return levels, next(choices for choices in range(1, _MAX_CHOICES + 1) if choices**levels >= vocab_size)


def row_width(vocab_size: int) -> int:
    return FIRST_NOISE + math.prod(noise_shape(vocab_size))


class SamplingRows:
    """Packs the sampled rows of a step on the host."""

    def __init__(self, vocab_size: int, spare_slot: int) -> None:
        self._vocab_size = vocab_size
        self._width = row_width(vocab_size)
        self._padding = np.frombuffer(_packed_settings(Sampling(), vocab_size), np.float32).copy()
        self._padding[SLOT] = spare_slot

    def pack(self, count: int, hidden_rows: Sequence[int], chunks: Sequence[Chunk]) -> NDArray[np.float32]:
        """Returns `count` rows. Those beyond `chunks` have default settings and the spare slot."""
        rows = np.zeros((count, self._width), np.float32)
        rows[:, :FIRST_NOISE] = self._padding
        samplings = [chunk.sampling or Sampling() for chunk in chunks]
        if chunks:
            packed = b"".join([_packed_settings(each, self._vocab_size) for each in samplings])
            rows[: len(chunks), :FIRST_NOISE] = np.frombuffer(packed, np.float32).reshape(-1, FIRST_NOISE)
            rows[: len(chunks), SLOT] = [chunk.slot for chunk in chunks]
            rows[: len(chunks), DRAFT_ID] = [
                chunk.token_ids[0] if chunk.is_draft else NO_DRAFT for chunk in chunks
            ]
        rows[: len(hidden_rows), HIDDEN_ROW] = hidden_rows
        if drawn := [row for row, sampling in enumerate(samplings) if sampling.temperature > 0]:
            seeds = [samplings[row].seed for row in drawn]
            positions = [chunks[row].sampled_position for row in drawn]
            rows[drawn, FIRST_NOISE:] = _gumbel_noise(seeds, positions, rows.shape[1] - FIRST_NOISE)
        return rows


@lru_cache(maxsize=1024)
def needed_processors(sampling: Sampling, vocab_size: int) -> frozenset[int]:
    """Returns the indices in PROCESSORS of those that a request needs."""
    params = effective_sampling(sampling)
    return frozenset(index for index, each in enumerate(PROCESSORS) if each.is_needed(params, vocab_size))


@lru_cache(maxsize=1024)
def _packed_settings(sampling: Sampling, vocab_size: int) -> bytes:
    params = effective_sampling(sampling)
    settings = [value for each in PROCESSORS for value in each.settings(params, vocab_size)]
    return np.array([0, 0, NO_DRAFT, params.temperature > 0, *settings], np.float32).tobytes()


def _gumbel_noise(seeds: Sequence[int], positions: Sequence[int], count: int) -> NDArray[np.float32]:
    """Returns `count` values for each seed."""
    streams = _mix(_mix(np.array(seeds, np.uint64) + _GOLDEN) + np.array(positions, np.uint64) * _GOLDEN)
    bits = _mix(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return (-np.log(-np.log(uniform))).astype(np.float32)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Applies SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
