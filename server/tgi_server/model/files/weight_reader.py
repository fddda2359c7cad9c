"""Reads a checkpoint's tensors one at a time, from safetensors files or PyTorch pickles."""

import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from tgi_server.layers.quantization.weight import QuantizedWeight
from tgi_server.model.files.repository import first_line
from tgi_server.protocol.errors import StartupError


class WeightReader:
    """The tensors of a set of weight files, by their stored names."""

    def __init__(self, files: list[Path]) -> None:
        self._files: dict[str, Path] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._last_pickle: dict[Path, dict[str, torch.Tensor]] = {}
        for path in files:
            self._shapes |= (shapes := self._read_shapes(path))
            self._files |= dict.fromkeys(shapes, path)

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def is_packed(self, name: str) -> bool:
        """Returns whether the weight is [outputs, inputs] even if its layer stores the transpose."""
        return False

    def read_codes(self, name: str, expert: int | None, is_transposed: bool) -> QuantizedWeight | None:
        """Returns a weight without dequantizing it, or None if it is not quantized."""
        return None

    def shape(self, name: str) -> tuple[int, ...]:
        return self._shapes[name]

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> torch.Tensor:
        """Returns a tensor, or a slice of it. Only the pages that `index` touches are read."""
        path, index = self._files[name], index[: len(self.shape(name))]
        if _is_pickle(path):
            return self._unpickled(path)[name][index].detach().clone(memory_format=torch.contiguous_format)
        # The file is opened for each read, because an open mapping would keep all pages read so far resident.
        with safe_open(path, "pt") as file:
            return file.get_slice(name)[index] if index else file.get_tensor(name)

    def _read_shapes(self, path: Path) -> dict[str, tuple[int, ...]]:
        if _is_pickle(path):
            return {name: tuple(tensor.shape) for name, tensor in self._unpickled(path).items()}
        try:
            with safe_open(path, "pt") as file:
                return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise _damaged_error(path, error) from None

    def _unpickled(self, path: Path) -> dict[str, torch.Tensor]:
        if path not in self._last_pickle:
            self._last_pickle.clear()  # first, so that at most one file is in memory
            self._last_pickle[path] = _unpickle(path)
        return self._last_pickle[path]


def _is_pickle(path: Path) -> bool:
    return path.suffix != ".safetensors"


def _unpickle(path: Path) -> dict[str, torch.Tensor]:
    """Loads a pickle without running its code. The format before torch 1.6 cannot be memory-mapped."""
    try:
        content = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise StartupError(
            f"{path} is damaged, or holds more than tensors and could run code: use safetensors weights."
        ) from None
    except Exception as error:
        raise _damaged_error(path, error) from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold named tensors: save the model with save_pretrained.")
    return {name: value for name, value in content.items() if isinstance(value, torch.Tensor)}


def _damaged_error(path: Path, error: Exception) -> StartupError:
    return StartupError(f"{path} is damaged ({first_line(error)}): delete it and fetch it again.")
