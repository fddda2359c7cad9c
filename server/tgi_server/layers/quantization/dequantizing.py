"""The method for a device with no kernel for a format. It dequantizes a layer each time that it runs."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.linear import RepackedLinear, frozen, frozen_copy
from tgi_server.layers.quantization.method import LinearMethod
from tgi_server.layers.quantization.weight import (
    QuantizedWeight,
    code_values,
    e4m3_values,
    from_e8m0,
    pack_nibbles,
    to_e8m0,
    unpack_bits,
)
from tgi_server.planner.specs import DTYPE_BYTES, DeviceSpec, WeightFormat


class DequantizingLinear(RepackedLinear):
    """A quantized linear layer made of ordinary operators."""

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
        device: torch.device,
        casts_fp8: bool = True,
    ) -> None:
        super().__init__()
        self._element, self._inputs, self.input_dtype = weight.element, weight.shape[1], dtype
        self._bits, self._computes_fp8 = int(weight.element[-1]), weight.element == "fp8" and not casts_fp8
        self.codes = frozen(
            (pack_nibbles(weight.codes) if self._bits == 4 else weight.codes.clone()).to(device)
        )
        scales = to_e8m0(weight.scales) if weight.element == "fp4" else weight.scales
        self.scales = frozen_copy(scales, device, None if weight.zeros is None else dtype)
        self.zeros, self.bias = frozen_copy(weight.zeros, device), frozen_copy(bias, device, dtype)
        self.groups = None if weight.group_size else frozen_copy(weight.groups, device, torch.int32)

    def multiply(self, inputs: Tensor) -> Tensor:
        return functional.linear(inputs, self.unpack(), self.bias)

    def unpack(self) -> Tensor:
        assert self.scales is not None
        codes = unpack_bits(self.codes, self._bits)[:, : self._inputs]
        values = (
            e4m3_values(codes) if self._computes_fp8 else code_values(self._element, codes, self.input_dtype)
        )
        scales = from_e8m0(self.scales) if self._element == "fp4" else self.scales
        if self.groups is None:
            values = values.unflatten(1, (scales.shape[1], -1))
        if self.zeros is not None:
            values = values - self._by_input(self.zeros.to(self.input_dtype))
        return (values * self._by_input(scales)).flatten(1).to(self.input_dtype)

    def _by_input(self, by_group: Tensor) -> Tensor:
        return by_group[..., None] if self.groups is None else by_group.index_select(1, self.groups)


class DequantizingMethod(LinearMethod):
    def __init__(
        self, weight_format: WeightFormat, dtype: str, device: torch.device, casts_fp8: bool = True
    ) -> None:
        """`dtype` is that of the activations. `casts_fp8` says whether the device converts all of E4M3."""
        self._casts_fp8 = casts_fp8
        self._format, self._dtype, self._device = weight_format, dtype, device

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        group_bits = {"fp4": 8, "fp8": 32}.get(self._format.element, 8 * DTYPE_BYTES[self._dtype] + 8)
        return device.with_quantization(
            bits_per_weight=self._format.bits_per_weight(group_bits),
            product="dequantized",
            method="dequantized one at a time in each step",
        )

    def pack(self, weight: QuantizedWeight, bias: Tensor | None, sizes: Sequence[int]) -> DequantizingLinear:
        return DequantizingLinear(weight, bias, getattr(torch, self._dtype), self._device, self._casts_fp8)
