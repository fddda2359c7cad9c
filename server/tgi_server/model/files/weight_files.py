"""Chooses a model's weight files from the names in its folder, as transformers and TGI choose them."""

import re
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEX_SUFFIX = ".index.json"
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt")

# Trainers and other runtimes leave these beside a model's weights.
_NOT_WEIGHTS = re.compile(
    r"args|arguments|training|^(adapter_|openvino_|optimizer|scheduler|scaler|rng_state)"
)


class WeightFiles(NamedTuple):
    """The files that hold a model's weights, which may not be downloaded yet."""

    folder: Path
    names: list[str]
    is_guess: bool = False  # no standard name, index or setting says that these files are one model

    @property
    def paths(self) -> list[Path]:
        return [self.folder / name for name in self.names]

    @property
    def missing(self) -> list[str]:
        return [name for name in self.names if not (self.folder / name).is_file()]


def standard_weights(
    names: Collection[str], entry_names: Iterable[str], read_index: Callable[[str], list[str]]
) -> list[str]:
    """Returns the files of the first entry, a weight file or an index, that has any of them in `names`."""
    for entry in entry_names:
        files = read_index(entry) if entry.endswith(INDEX_SUFFIX) else [entry]
        # An index with none of its shards was left behind by an earlier save.
        if any(name in names for name in files):
            return files
    return []


def other_weights(names: Collection[str]) -> list[str]:
    """Returns all top-level files of the preferred format, whatever their names, which is what TGI loads."""
    candidates = sorted(name for name in names if "/" not in name and not _NOT_WEIGHTS.search(name))
    by_format = ([name for name in candidates if name.endswith(suffix)] for suffix in WEIGHT_SUFFIXES)
    return next(filter(None, by_format), [])
