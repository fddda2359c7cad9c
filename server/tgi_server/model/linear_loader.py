"""Replaces a stock model's linear layers with the device's, and loads their weights."""

import logging
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.layers.linear import (
    LinearPart,
    PackedLinear,
    Packer,
    frozen,
    is_transposed,
    replacement_modules,
)
from tgi_server.layers.quantization.method import Calibrator
from tgi_server.layers.quantization.weight import QuantizedWeight, join_outputs
from tgi_server.model.weight_source import WeightSource, concatenate
from tgi_server.planner.specs import Quantization, WeightFormat
from tgi_server.platforms.interface import Device
from tgi_server.utils.memory import format_bytes

logger = logging.getLogger(__name__)

# Routers and other small layers are often left out of a checkpoint's quantization, and of its settings too.
_UNPLANNED_SHARE = 0.02


class LinearLoader:
    """Loads the layers that the plan quantizes through the device's `LinearMethod`, and the others plain."""

    def __init__(
        self,
        model: Any,
        source: WeightSource,
        device: Device,
        stored_format: WeightFormat | None = None,
        calibrator: Calibrator | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        """`quantization` is for a model other than the one that the device was opened for."""
        quantization = quantization or device.spec.quantization
        self._model, self._source, self._device = model, source, device
        self._method = calibrator or device.linear_method
        self._quantized = frozenset(calibrator.linears) if calibrator else quantization.linears
        self._stored_format = stored_format if quantization.keeps_codes else None
        self._packed_weights = 0
        self._unplanned_bytes: dict[str, int] = {}  # of the layers that had to load plain, against the plan

    def load(self, group: Sequence[str]) -> None:
        """Loads layers that read the same input, and joins those that one matrix can hold."""
        quantized = [name for name in group if name in self._quantized]
        if plain := [name for name in group if name not in self._quantized]:
            self._load_values(plain, self._device.pack_linear)
        if self._method.needs_stock_linears:
            for name in quantized:
                self._load_stock(name)
        elif self._stored_format is not None:
            self._load_codes(quantized, self._stored_format)
        elif quantized:
            self._load_values(quantized, partial(self._method.quantize, quantized[0]))

    def finish(self) -> None:
        self._method.finish(self._model)
        unplanned = self._unplanned_bytes
        if (size := sum(unplanned.values())) > _UNPLANNED_SHARE * self._packed_weights:
            logger.warning(
                "%d layers, such as %s, are not stored as the quantization settings say, and take %s in "
                "full precision. The memory plan is too low by part of that.",
                *(len(unplanned), next(iter(unplanned)), format_bytes(size)),
            )

    def _load_values(self, names: Sequence[str], pack: Packer) -> int:
        """Returns the size of the plain weights."""
        weights = [self._source.read(f"{name}.weight", transpose=self._is_transposed(name)) for name in names]
        sizes, whole = [len(weight) for weight in weights], concatenate(weights).contiguous()
        del weights
        self._install(pack(whole, self._read_bias(names, sizes)), names, sizes)
        return whole.nbytes

    def _load_codes(self, names: Sequence[str], stored_format: WeightFormat) -> None:
        weights: dict[str, QuantizedWeight] = {}
        for name in names:
            weight = self._source.read_codes(
                f"{name}.weight", stored_format, transpose=self._is_transposed(name)
            )
            weights |= {} if weight is None else {name: weight}
        if plain := [name for name in names if name not in weights]:
            self._unplanned_bytes[plain[0]] = self._load_values(plain, self._device.pack_linear)
        while weights:
            first = next(iter(weights.values()))
            joined = {name: weights.pop(name) for name in list(weights) if first.joins(weights[name])}
            sizes, whole = [each.shape[0] for each in joined.values()], join_outputs(list(joined.values()))
            layer = self._method.pack(whole, self._read_bias(list(joined), sizes), sizes)
            self._install(layer, list(joined), sizes)
            self._packed_weights += whole.codes.numel()

    def _load_stock(self, name: str) -> None:
        weight = self._source.read(f"{name}.weight", transpose=self._is_transposed(name))
        layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
        layer.weight = frozen(weight.contiguous())
        if (bias := self._read_bias([name], [len(weight)])) is not None:
            layer.bias = frozen(bias)
        self._model.set_submodule(name, layer)

    def _is_transposed(self, name: str) -> bool:
        return is_transposed(self._model.get_submodule(name))

    def _read_bias(self, names: Sequence[str], sizes: Sequence[int]) -> Tensor | None:
        """Returns the joined bias, with zeros for a layer that has none, or None if none has one."""
        stored = {
            name: self._source.read(f"{name}.bias")
            for name in names
            if self._model.get_submodule(name).bias is not None
        }
        if not stored:
            return None
        zeros = next(iter(stored.values())).new_zeros
        return torch.cat([stored.get(name, zeros(size)) for name, size in zip(names, sizes, strict=True)])

    def _install(self, layer: PackedLinear, names: Sequence[str], sizes: Sequence[int]) -> None:
        layer.parts = tuple(map(LinearPart, names, accumulate(sizes, initial=0), sizes))
        for name, module in replacement_modules(layer).items():
            self._model.set_submodule(name, module)
