"""Finds, reads and validates INC's calibration statistics.

A statistics file maps each module's name to the largest magnitude of its input and of its weight.
optimum-habana uses transformers' names for linear layers and gives them the same inputs, so its entries for
them apply unchanged. Its other entries are for its own attention modules, and are ignored.
"""

import glob
import math
import pickle
import re
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

from numpy.lib import format as npy

SUFFIX = "_hooks_maxabs"

_ARRAY_CONSTRUCTORS = {"_reconstruct", "ndarray", "dtype", "scalar"}
_ARRAY_MODULES = {"numpy", "numpy.core.multiarray", "numpy._core.multiarray"}


class StatisticsError(Exception):
    """The statistics are missing or do not match the model, so it must be measured again."""


class Statistics(NamedTuple):
    """The largest magnitudes that were measured, by module name."""

    path: Path
    input_peaks: dict[str, float]
    weight_peaks: dict[str, float]


def file_for_one_card(stats_path: str, suffix: str = ".npz") -> Path:
    """Returns the path of a statistics file whose name has no rank in it."""
    return Path(stats_path + SUFFIX + suffix).expanduser()


def find(stats_path: str, rank: int = 0, world_size: int = 1) -> Path:
    """Returns the statistics file for a tensor-parallel rank.

    A file's name ends in _RANK_WORLDSIZE if the measuring process had a rank, even if it was the only one.
    Statistics from a single card bound the values on every rank, so they serve any tensor-parallel size.
    """
    plain = file_for_one_card(stats_path)
    suffixes = [f"_{rank}_{world_size}.npz"] * (world_size > 1) + [".npz", "_0_1.npz"]
    for path in (file_for_one_card(stats_path, suffix) for suffix in suffixes):
        if path.is_file():
            return path
    names = [path.name for path in plain.parent.glob(f"{glob.escape(plain.stem)}_*.npz")]
    if sizes := {match[1] for name in names if (match := re.search(rf"{SUFFIX}_\d+_(\d+)\.npz$", name))}:
        raise StatisticsError(
            f"the statistics in {plain.parent} were measured on {' and '.join(sorted(sizes))} cards, "
            f"and this server runs on {world_size if world_size > 1 else 'one'}"
        )
    raise StatisticsError(f"there are no statistics at {plain.absolute()}")


def read(path: Path) -> Statistics:
    try:
        nodes = _unpickle(path)["Nodes"]
        inputs = {name: node.get("inputs", node.get("input")) for name, node in nodes.items()}
        weights = {name: node.get("params", {}).get("weight") for name, node in nodes.items()}
        return Statistics(
            path,
            {name: float(arrays[0].max()) for name, arrays in inputs.items() if arrays},
            {name: float(array.max()) for name, array in weights.items() if array is not None},
        )
    except Exception as error:
        raise StatisticsError(
            f"{path} is not a file of statistics ({type(error).__name__}: {error})"
        ) from None


def check_covers(statistics: Statistics, names: list[str], all_names: list[str]) -> None:
    """Checks that the statistics are from this model, and have a finite entry for each layer in `names`.

    `all_names` lists all of the model's linear layers.
    """
    peaks, path = statistics.input_peaks, statistics.path
    if missing := [name for name in names if name not in peaks]:
        raise StatisticsError(
            f"{path} lacks {len(missing)} of {len(names)} linear layers, such as {missing[0]}"
        )
    # A deeper model's file has all the names of a shallower model, so look for extra layers too.
    kinds, known = set(map(_without_layer_index, all_names)), set(all_names)
    if extra := [name for name in peaks if name not in known and _without_layer_index(name) in kinds]:
        raise StatisticsError(f"{path} was measured on another model, which has {extra[0]}")
    if non_finite := [name for name in names if not math.isfinite(peaks[name])]:
        raise StatisticsError(f"{path} holds {peaks[non_finite[0]]} for {non_finite[0]}")


def _without_layer_index(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


class _ArraysOnly(pickle.Unpickler):
    """Unpickles only numpy arrays. The file is a pickle, and INC would run any code that it holds."""

    def find_class(self, module: str, name: str) -> Any:
        if module not in _ARRAY_MODULES or name not in _ARRAY_CONSTRUCTORS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not an array")
        return super().find_class(module, name)


def _unpickle(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive, archive.open("arr_0.npy") as file:
        (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
        return _ArraysOnly(file).load().item()
