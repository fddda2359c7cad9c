"""Gaudi's methods for a checkpoint's codes. A plan can import this without the card's software."""

from collections.abc import Sequence

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from tgi_server.config.config import Config
from tgi_server.layers.linear import RepackedLinear, frozen_copy
from tgi_server.layers.quantization.dequantizing import DequantizingLinear, DequantizingMethod
from tgi_server.layers.quantization.method import LinearMethod
from tgi_server.layers.quantization.weight import QuantizedWeight, code_values, pack_nibbles
from tgi_server.planner.specs import DTYPE_BYTES, DeviceSpec, ModelSpec, WeightFormat
from tgi_server.platforms.hpu.fp8.operators import FP8, Fp8Linear, has_fp8, max_fp8_value

_CARD = torch.device("hpu")
_CODES_IN_A_WORD = 8


def choose_method(
    config: Config, model: ModelSpec, spec: DeviceSpec, card_name: str, weight_format: WeightFormat
) -> LinearMethod:
    # The first Gaudi has neither FP8 nor the 4-bit operators, and none of them gives float16.
    if has_fp8(card_name) and spec.dtype != "float16" and not config.platform.disable_custom_kernels:
        if weight_format.element == "fp8":
            return Fp8Method(weight_format, spec.dtype, card_name)
        if weight_format.element == "int4":
            return Int4Method(weight_format, spec.dtype)
        if weight_format.element == "fp4" and model.has_clamped_experts and spec.execution != "eager":
            return Mxfp4Method(weight_format, spec.dtype, spec.execution == "graphs")
    return DequantizingMethod(weight_format, spec.dtype, _CARD, casts_fp8=False)


def _words(codes: Tensor) -> Tensor:
    """Packs each row of 4-bit codes into int32 words, lowest bits first."""
    return pack_nibbles(codes).flatten().view(torch.int32).view(len(codes), -1)


class Int4Linear(RepackedLinear):
    """A 4-bit linear layer, which the card's conversion operator dequantizes for a plain product."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__()
        assert weight.zeros is not None
        self._outputs, self.input_dtype = weight.shape[0], dtype
        codes, zeros, scales = (
            functional.pad(each.T, (0, -self._outputs % _CODES_IN_A_WORD))
            for each in (weight.codes, weight.zeros, weight.scales)
        )
        self.codes, self.zeros = frozen_copy(_words(codes), _CARD), frozen_copy(_words(zeros), _CARD)
        self.scales, self.bias = frozen_copy(scales, _CARD, dtype), frozen_copy(bias, _CARD, dtype)
        self.groups = None if weight.group_size else frozen_copy(weight.groups, _CARD, torch.int32)

    def multiply(self, inputs: Tensor) -> Tensor:
        output = inputs @ self.convert()
        return output if self.bias is None else output + self.bias

    def convert(self) -> Tensor:
        """Returns the weight as [inputs, outputs]."""
        groups = () if self.groups is None else (self.groups,)
        weight = torch.ops.hpu.convert_from_uint4(
            self.codes, self.scales, self.zeros, self.input_dtype, *groups
        )
        return weight if weight.shape[1] == self._outputs else weight[:, : self._outputs].contiguous()

    def unpack(self) -> Tensor:
        return self.convert().T


class Int4Method(LinearMethod):
    def __init__(self, weight_format: WeightFormat, dtype: str) -> None:
        self._format, self._dtype = weight_format, dtype

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        return device.with_quantization(
            bits_per_weight=self._format.bits_per_weight(8 * DTYPE_BYTES[self._dtype] + 4),
            product="dequantized",
            method="converted by the card's 4-bit operator in each step",
        )

    def pack(self, weight: QuantizedWeight, bias: Tensor | None, sizes: Sequence[int]) -> Int4Linear:
        return Int4Linear(weight, bias, getattr(torch, self._dtype))


class Fp8Method(LinearMethod):
    """Keeps a checkpoint's FP8 codes, with the one scale for each output that the card's products take.

    Where an output has several scales, its codes are rounded again for the largest. Gaudi 2 has half the
    range that checkpoints use, so there the codes are halved and the scales doubled.
    """

    def __init__(self, weight_format: WeightFormat, dtype: str, card_name: str) -> None:
        self._format, self._dtype = weight_format, getattr(torch, dtype)
        self._divisor = 1 if max_fp8_value(card_name, FP8) == torch.finfo(FP8).max else 2

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        scales = (
            "block scales merged for each output" if self._format.group_size else "the checkpoint's scales"
        )
        inputs = {
            "static": "its static scales for the inputs",
            "dynamic": "a scale for each token",
            None: "unquantized inputs",
        }[self._format.fp8_inputs]
        product = "fp8" if self._format.fp8_inputs else "dequantized"
        return device.with_quantization(product=product, method=f"with {scales}, and {inputs}")

    def pack(self, weight: QuantizedWeight, bias: Tensor | None, sizes: Sequence[int]) -> Fp8Linear:
        scales = weight.scales.abs().amax(1, keepdim=True).clamp(min=torch.finfo().tiny) * self._divisor
        codes = weight.codes.view(FP8)
        if not (factors := weight.scales / scales).eq(1).all():
            codes = code_values("fp8", weight.codes, torch.float32).mul_(factors[:, weight.groups]).to(FP8)
        input_scale = None
        if self._format.fp8_inputs == "static" and weight.input_scale:
            input_scale = frozen_copy(
                torch.tensor([weight.input_scale * self._divisor]), _CARD, torch.float32
            )
        max_input = torch.finfo(FP8).max / self._divisor if self._format.fp8_inputs else None
        placed = codes.to(_CARD), scales.flatten().to(_CARD), frozen_copy(bias, _CARD, self._dtype)
        return Fp8Linear(*placed, self._dtype, max_input, input_scale)


class Mxfp4Linear(DequantizingLinear):
    """One of an expert's MXFP4 layers, laid out for the fused operator. It can also run alone.

    That operator needs a bias, and takes the gate's and the up projection's outputs interleaved.
    """

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None, parts: int, dtype: torch.dtype, is_lazy: bool
    ) -> None:
        def interleave(rows: Tensor) -> Tensor:
            return rows.unflatten(0, (parts, -1)).transpose(0, 1).flatten(0, 1)

        bias = torch.zeros(weight.shape[0]) if bias is None else interleave(bias)
        super().__init__(weight.select_outputs(interleave), bias, dtype, _CARD)
        self._parts, self.is_lazy = parts, is_lazy

    def multiply(self, inputs: Tensor) -> Tensor:
        return self._in_order(functional.linear(inputs, super().unpack(), self.bias))

    def unpack(self) -> Tensor:
        return self._in_order(super().unpack().T).T

    def _in_order(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, (-1, self._parts)).mT.flatten(-2)


class Mxfp4Method(DequantizingMethod):
    def __init__(self, weight_format: WeightFormat, dtype: str, is_lazy: bool) -> None:
        super().__init__(weight_format, dtype, _CARD)
        self._is_lazy = is_lazy

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        device = super().plan(device).with_quantization(method="in the card's fused operator for experts")
        return replace(device, routes_experts=True)

    def pack(self, weight: QuantizedWeight, bias: Tensor | None, sizes: Sequence[int]) -> Mxfp4Linear:
        return Mxfp4Linear(weight, bias, len(sizes), getattr(torch, self._dtype), self._is_lazy)
