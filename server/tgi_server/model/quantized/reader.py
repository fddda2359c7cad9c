"""Reads a quantized checkpoint's weights, as codes or dequantized."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tgi_server.layers.quantization.weight import QuantizedWeight
from tgi_server.model.files.repository import first_line
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.quantized import layouts
from tgi_server.model.quantized.schemes import QuantizationScheme
from tgi_server.planner.specs import MXFP4_GROUP_SIZE
from tgi_server.protocol.errors import StartupError


class QuantizedReader(WeightReader):
    """A `WeightReader` that presents each quantized weight's tensors as one in float32."""

    def __init__(self, files: list[Path], scheme: QuantizationScheme) -> None:
        super().__init__([])  # all reads go to `stored`
        self.stored = WeightReader(files)
        self._scheme = scheme
        self._last_read: dict[tuple[str, int | None, bool], QuantizedWeight] = {}
        # The stored tensors that make up each quantized weight. Any other tensor is passed through unchanged.
        self.parts = layouts.quantized_weights(scheme.method, dict.fromkeys(self.stored))
        for weight, parts in self.parts.items():
            if weight in self.stored and "weight" not in parts:
                raise StartupError(
                    f"{weight} is stored both plain and in {scheme.method}, so it is not known which is "
                    "meant: quantize the model again."
                )

    def __contains__(self, name: str) -> bool:
        return name in self.parts or name in self.stored

    def __iter__(self) -> Iterator[str]:
        yield from self.parts
        used = {name for parts in self.parts.values() for name in parts.values()}
        yield from (name for name in self.stored if name not in used)

    def is_packed(self, name: str) -> bool:
        return "qweight" in self.parts.get(name, ())

    def shape(self, name: str) -> tuple[int, ...]:
        parts = self.parts.get(name, {"weight": name})
        if "blocks" in parts:  # a stack of [outputs, groups, bytes], whose plain form is transposed
            experts, outputs, groups, *_ = self.stored.shape(parts["blocks"])
            return experts, groups * MXFP4_GROUP_SIZE, outputs
        return self.stored.shape(name) if "weight" in parts else self._read_codes(name, None, False).shape

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        if name not in self.parts:
            return self.stored.read(name, index)
        if len(shape := self.shape(name)) == 2:
            return self._read_codes(name, None, False).dequantize()[index]
        matrices = [self._read_codes(name, each, False).dequantize() for each in range(shape[0])[index[0]]]
        stack = torch.stack(matrices)
        return (stack.mT if "blocks" in self.parts[name] else stack)[(slice(None), *index[1:])]

    def read_codes(self, name: str, expert: int | None, is_transposed: bool) -> QuantizedWeight | None:
        """Returns a weight as [outputs, inputs], or None if it is not quantized.

        `expert` selects one matrix of a stack, and `is_transposed` tells the order of the plain form.
        """
        if name not in self.parts:
            return None
        # The packed layouts have one order, whatever the plain form's is.
        return self._read_codes(name, expert, is_transposed and "weight" in self.parts[name])

    def _read_codes(self, name: str, expert: int | None, transposes: bool) -> QuantizedWeight:
        """Keeps the last result, since a shape, or several slices, may be asked of one weight in turn."""
        if (key := (name, expert, transposes)) not in self._last_read:
            self._last_read.clear()
            self._last_read[key] = self._parse(*key)
        return self._last_read[key]

    def _parse(self, name: str, expert: int | None, transposes: bool) -> QuantizedWeight:
        try:
            parts = {part: self._read_part(stored, expert) for part, stored in self.parts[name].items()}
            return self._scheme.read(_transposed(parts) if transposes else parts)
        except (LookupError, RuntimeError, ValueError, ZeroDivisionError) as error:
            raise StartupError(
                f"{name.removesuffix('.weight')} is not stored in {self._scheme.method} as config.json "
                f"describes it ({type(error).__name__}: {first_line(error)}): they do not belong together."
            ) from None

    def _read_part(self, name: str, expert: int | None) -> Tensor:
        return (
            self.stored.read(name)
            if expert is None
            else self.stored.read(name, (slice(expert, expert + 1),))[0]
        )


def _transposed(parts: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: (each[:, None] if each.dim() == 1 else each).t() for name, each in parts.items()}
