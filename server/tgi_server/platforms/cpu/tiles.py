"""Chooses each kernel's register tile by a short trial, whose outcome is stored beside the library.

Every candidate gives the same bits, so a trial that noise has misled costs only time.
"""

import contextlib
import logging
from collections.abc import Mapping
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import msgspec

from tgi_server.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)

KERNELS = ("float", "int8", "groups", "attention")  # as TiledKernel in kernels/tile_rows.h
_ROUNDS = 7
_MARGIN = 1.03  # a candidate replaces the first one only if it is this much faster


def candidates(library: Any) -> list[int]:
    """Returns the limits on a tile's rows that suit the library's instruction set, the usual best first."""
    return list(takewhile(bool, map(library.tgi_tile_candidate, count())))


def use(library: Any, rows: Mapping[str, int]) -> None:
    for kernel, limit in rows.items():
        library.tgi_set_tile_rows(KERNELS.index(kernel), limit)


def settle(library: Any, path: Path) -> None:
    """Makes the library use the tiles that `path` holds, after a trial if it holds none that are valid."""
    try:
        rows = msgspec.json.decode(path.read_bytes(), type=dict[str, int])
    except (OSError, msgspec.DecodeError):
        rows = {}
    if tuple(rows) != KERNELS or not set(rows.values()) <= set(candidates(library)):
        rows = {kernel: _fastest(library, kernel) for kernel in KERNELS}
        with contextlib.suppress(OSError):  # the next start then repeats the trial
            write_atomically(path, msgspec.json.encode(rows))
    use(library, rows)
    logger.debug("Rows in the CPU kernels' tiles: %s.", ", ".join(f"{name} {n}" for name, n in rows.items()))


def _fastest(library: Any, kernel: str) -> int:
    times: dict[int, list[int]] = {limit: [] for limit in candidates(library)}
    for limit in list(times) * _ROUNDS:
        use(library, {kernel: limit})
        times[limit].append(library.tgi_time_tiles(KERNELS.index(kernel)))
    usual = next(iter(times))
    return min(times, key=lambda limit: min(times[limit]) * (1 if limit == usual else _MARGIN))
