"""Reads a quantized checkpoint as if it held the dequantized weights."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from tgi_server.model.files.repository import first_line
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.quantized import layouts
from tgi_server.model.quantized.schemes import QuantizationScheme
from tgi_server.protocol.errors import StartupError


class DequantizingReader(WeightReader):
    """A `WeightReader` that presents each quantized layer's tensors as one float32 `weight`."""

    def __init__(self, files: list[Path], scheme: QuantizationScheme) -> None:
        super().__init__([])  # all reads go to `_stored`
        self._stored = WeightReader(files)
        self._scheme = scheme
        self._cached: dict[str, Tensor] = {}
        parts = defaultdict(list)
        for name in self._stored:
            layer, _, part = name.rpartition(".")
            parts[f"{layer}.weight"].append(part)
        # The stored tensors that make up each quantized weight. Any other tensor is passed through unchanged.
        used = {weight: layouts.used_tensors(scheme.method, tensors) for weight, tensors in parts.items()}
        self._tensors_of = {weight: tensors for weight, tensors in used.items() if tensors}
        for weight, tensors in self._tensors_of.items():
            if weight in self._stored and "weight" not in tensors:
                raise StartupError(
                    f"{weight} is stored both plain and in {scheme.method}, so it is not known which is "
                    "meant: quantize the model again."
                )

    def __contains__(self, name: str) -> bool:
        return name in self._tensors_of or name in self._stored

    def __iter__(self) -> Iterator[str]:
        yield from self._tensors_of
        for name in self._stored:
            layer, _, part = name.rpartition(".")
            if part not in self._tensors_of.get(f"{layer}.weight", ()):
                yield name

    def is_packed(self, name: str) -> bool:
        return "qweight" in self._tensors_of.get(name, ())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._dequantized(name).shape) if name in self._tensors_of else self._stored.shape(name)

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        return self._dequantized(name)[index] if name in self._tensors_of else self._stored.read(name, index)

    def _dequantized(self, name: str) -> Tensor:
        if name not in self._cached:
            self._cached.clear()
            layer = name.removesuffix(".weight")
            parts = {part: self._stored.read(f"{layer}.{part}") for part in self._tensors_of[name]}
            try:
                self._cached[name] = self._scheme.dequantize(parts)
            except (LookupError, RuntimeError, ValueError, AssertionError, ZeroDivisionError) as error:
                raise StartupError(
                    f"{layer} is not stored in {self._scheme.method} as config.json describes it "
                    f"({type(error).__name__}: {first_line(error)}): they do not belong together."
                ) from None
        return self._cached[name]
