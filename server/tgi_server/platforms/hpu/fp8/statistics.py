"""INC's files of statistics: for each module's name, the largest magnitude of its input and of its weight.

optimum-habana keeps transformers' names for linear layers, and feeds them the same values, so its entries for
those apply as they are. Its other entries are for attention modules of its own, and go unused.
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

_ARRAY_MAKERS = {"_reconstruct", "ndarray", "dtype", "scalar"}
_ARRAY_MODULES = {"numpy", "numpy.core.multiarray", "numpy._core.multiarray"}


class UnfitError(Exception):
    """Measuring again is the cure."""


class Statistics(NamedTuple):
    path: Path
    input_peaks: dict[str, float]
    weight_peaks: dict[str, float]


def file_for_one_card(stats_path: str, ending: str = ".npz") -> Path:
    return Path(stats_path + SUFFIX + ending).expanduser()


def find(stats_path: str, shard: int = 0, shards: int = 1) -> Path:
    """A name ends in _RANK_WORLDSIZE if the measuring process had a rank, even as the only one.

    What one card measured bounds the values of every shard, so it serves any number of them.
    """
    plain = file_for_one_card(stats_path)
    endings = [f"_{shard}_{shards}.npz"] * (shards > 1) + [".npz", "_0_1.npz"]
    for path in (file_for_one_card(stats_path, ending) for ending in endings):
        if path.is_file():
            return path
    names = [path.name for path in plain.parent.glob(f"{glob.escape(plain.stem)}_*.npz")]
    if sizes := {match[1] for name in names if (match := re.search(rf"{SUFFIX}_\d+_(\d+)\.npz$", name))}:
        raise UnfitError(
            f"the statistics in {plain.parent} were measured on {' and '.join(sorted(sizes))} cards, "
            f"and this server runs on {shards if shards > 1 else 'one'}"
        )
    raise UnfitError(f"there are no statistics at {plain.absolute()}")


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
        raise UnfitError(f"{path} is not a file of statistics ({type(error).__name__}: {error})") from None


def check_covers(statistics: Statistics, names: list[str], all_names: list[str]) -> None:
    """`names` are the layers to quantize, of the model's `all_names`."""
    peaks, path = statistics.input_peaks, statistics.path
    if missing := [name for name in names if name not in peaks]:
        raise UnfitError(f"{path} lacks {len(missing)} of {len(names)} linear layers, such as {missing[0]}")
    # A deeper model's file has all the names of a shallower one's.
    kinds, own = set(map(_without_numbers, all_names)), set(all_names)
    if strays := [name for name in peaks if name not in own and _without_numbers(name) in kinds]:
        raise UnfitError(f"{path} was measured on another model, which has {strays[0]}")
    if unsound := [name for name in names if not math.isfinite(peaks[name])]:
        raise UnfitError(f"{path} holds {peaks[unsound[0]]} for {unsound[0]}")


def _without_numbers(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)


class _ArraysOnly(pickle.Unpickler):
    """The file is a pickle, and INC would run any code in it."""

    def find_class(self, module: str, name: str) -> Any:
        if module not in _ARRAY_MODULES or name not in _ARRAY_MAKERS:
            raise pickle.UnpicklingError(f"it holds {module}.{name}, which is not an array")
        return super().find_class(module, name)


def _unpickle(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive, archive.open("arr_0.npy") as file:
        (npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0)(file)
        return _ArraysOnly(file).load().item()
