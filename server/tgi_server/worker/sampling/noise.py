"""A request's randomness: a function of its seed and position alone, computed on the host."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def grid_side(vocab_size: int) -> int:
    """The vocabulary is drawn from as a square: a row, then a place in it."""
    return math.isqrt(vocab_size - 1) + 1


def gumbel_noise(seeds: Sequence[int], positions: Sequence[int], count: int) -> NDArray[np.float32]:
    """[len(seeds), count]"""
    streams = _mix(_mix(np.array(seeds, np.uint64) + _GOLDEN) + np.array(positions, np.uint64) * _GOLDEN)
    bits = _mix(streams[:, None] + np.arange(1, count + 1, dtype=np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) / 2**52
    return (-np.log(-np.log(uniform))).astype(np.float32)


def _mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function."""
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
