"""The CPU's linear layer for weights with a scale for each group of inputs. See kernels/quantized.cpp."""

from collections.abc import Container, Sequence
from enum import IntEnum

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.linear import PackedLinear, frozen
from tgi_server.layers.quantization.method import LinearMethod
from tgi_server.layers.quantization.rounding import round_to_int4
from tgi_server.layers.quantization.weight import (
    QuantizedWeight,
    from_e8m0,
    pack_nibbles,
    to_e8m0,
    unpack_bits,
)
from tgi_server.planner.specs import DeviceSpec, WeightFormat
from tgi_server.platforms.cpu.linear import Int8Linear, KernelLinear, pad_channels, round_to_int8
from tgi_server.platforms.cpu.native import STRIP


class InputForm(IntEnum):
    """What a layer's inputs become before their products with integer codes, as in kernels/kernels.h."""

    INT16 = 0
    FLOAT32 = 1
    INT8 = 2  # for int4 codes, and for Int8VnniLinear

    @property
    def block(self) -> int:
        """A group is padded to a multiple of this many inputs."""
        return 32 if self is InputForm.INT8 else 8

    @property
    def nibble_axes(self) -> tuple[int, int]:
        """A block of 4-bit codes is [4, swapped, kept], and is stored as [swapped, 4, kept]."""
        return (4, 2) if self is InputForm.INT8 else (2, 1)


# A longer group is split, so that its sum of products with int16 inputs stays within int32.
_MAX_GROUP_SIZES = {"int4": 2048, "fp4": 2048, "int8": 256, "fp8": 2**30}
_DTYPES = {"int4": torch.int32, "fp4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_WORD_BYTES = {"int4": 4, "fp4": 4, "int8": 2, "fp8": 1}
_HEADER_VALUES = 4  # of InputGroups in kernels/kernels.h
# The rank of each E2M1 code's value among the fifteen, and the code of each rank.
_FP4_RANKS = (*range(7, 15), *range(7, -1, -1))
_FP4_CODES = (*range(15, 8, -1), *range(8))


class GroupQuantizedLinear(KernelLinear):
    """A linear layer with 4-bit or 8-bit codes, which the kernel reads as they are."""

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None, form: InputForm = InputForm.INT16
    ) -> None:
        super().__init__()
        (self.outputs, self.inputs), self._element = weight.shape, weight.element
        order = weight.groups.argsort(stable=True)
        if form is InputForm.INT8 and weight.element != "int4":
            raise TypeError(f"Inputs in int8 need int4 codes, not {weight.element}")
        form = InputForm.FLOAT32 if weight.element == "fp8" else form
        max_size = form.block if form is InputForm.INT8 else _MAX_GROUP_SIZES[weight.element]
        sizes, sources = _split_groups(weight.groups, max_size)
        is_reordered = not torch.equal(order, torch.arange(self.inputs))
        places, padded_inputs = _places(sizes, order, form.block)
        self.groups = _input_groups(sizes.cumsum(0), padded_inputs, form, order if is_reordered else None)

        codes = weight.codes
        if weight.element == "fp4":
            codes = torch.tensor(_FP4_RANKS, dtype=torch.uint8)[codes.int()]
        if is_reordered or padded_inputs != self.inputs:
            codes = codes.new_zeros(self.outputs, padded_inputs).index_copy_(1, places, codes)
        if weight.element == "int8":
            codes = codes ^ 0x80
        elif weight.element != "fp8":
            codes = pack_nibbles(codes.unflatten(1, (-1, 4, *form.nibble_axes)).transpose(2, 3).flatten(1))
        words = _by_strip(codes.unflatten(1, (-1, _WORD_BYTES[weight.element])))
        self.panels = frozen(words.view(_DTYPES[weight.element]))
        self.scales, self.bias = frozen(_by_strip(_packed_scales(weight)[:, sources])), pad_channels(bias)

    def unpack(self) -> Tensor:
        assert self.groups is not None
        assert self.scales is not None
        count, _, is_reordered, form_code = self.groups[:_HEADER_VALUES].tolist()
        form = InputForm(form_code)
        ends, order = self.groups[_HEADER_VALUES:].long().tensor_split([count])
        sizes = ends.diff(prepend=ends.new_zeros(1))
        places, padded_inputs = _places(
            sizes, order if is_reordered else torch.arange(self.inputs), form.block
        )

        codes = self._by_output(self.panels.view(torch.uint8)).flatten(1)
        if self._element == "int8":
            codes = codes ^ 0x80
        elif self._element != "fp8":
            swapped, kept = form.nibble_axes
            codes = unpack_bits(codes, 4).unflatten(1, (-1, swapped, 4, kept)).transpose(2, 3).flatten(1)
        if is_reordered or padded_inputs != self.inputs:
            codes = codes.index_select(1, places)
        scales, zeros = self._by_output(self.scales), None
        if self._element == "fp4":
            codes, scales = torch.tensor(_FP4_CODES, dtype=torch.uint8)[codes.int()], from_e8m0(scales)
        elif self._element != "fp8":
            scales, zeros = (scales & ~0xFF).view(torch.float32), (scales & 0xFF).to(torch.uint8)
        groups = torch.repeat_interleave(sizes + -sizes % form.block)[places]
        return QuantizedWeight(self._element, codes, scales, zeros, groups).dequantize()

    def _by_output(self, strips: Tensor) -> Tensor:
        return strips.transpose(1, 2).flatten(0, 1)[: self.outputs]


class Int8VnniLinear(KernelLinear):
    """A linear layer with the weights of `Int8Linear`, whose inputs are rounded to int8 in groups.

    VNNI multiplies those at twice the rate of int16, and needs the weight's codes to be unsigned.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        (self.outputs, self.inputs), block = weight.shape, InputForm.INT8.block
        ends = torch.arange(block, self.inputs + block, block).clamp(max=self.inputs)
        self.groups = _input_groups(ends, len(ends) * block, InputForm.INT8)
        codes, scales = round_to_int8(weight)
        unsigned = functional.pad(codes, (0, -self.inputs % block)).view(torch.uint8).bitwise_xor_(0x80)
        words = unsigned.unflatten(1, (-1, 4, block // 4)).transpose(2, 3).flatten(1, 2)
        self.panels = frozen(_by_strip(words).view(torch.int8))
        self.scales, self.bias = pad_channels(scales), pad_channels(bias)

    def unpack(self) -> Tensor:
        assert self.scales is not None
        words = (self.panels ^ -0x80).transpose(1, 2).flatten(0, 1)
        codes = words.unflatten(1, (-1, InputForm.INT8.block // 4)).transpose(2, 3).flatten(1)
        return (codes * self.scales[:, None])[: self.outputs, : self.inputs]


def _input_groups(ends: Tensor, padded_inputs: int, form: InputForm, order: Tensor | None = None) -> Tensor:
    """Returns the InputGroups of kernels/kernels.h."""
    header = torch.tensor([len(ends), padded_inputs, order is not None, int(form)])
    return frozen(torch.cat([header, ends] if order is None else [header, ends, order]).int())


def _split_groups(groups: Tensor, max_size: int) -> tuple[Tensor, Tensor]:
    """Returns the size of each of the kernel's groups, and the weight's group that it is part of."""
    pieces = [
        (min(max_size, size - start), group)
        for group, size in enumerate(groups.bincount().tolist())
        for start in range(0, size, max_size)
    ]
    sizes, sources = torch.tensor(pieces).T
    return sizes, sources


def _places(sizes: Tensor, order: Tensor, block: int) -> tuple[Tensor, int]:
    """Returns each input's place among the padded groups, and their total size."""
    padding = -sizes % block
    sorted_places = torch.arange(len(order)) + (padding.cumsum(0) - padding).repeat_interleave(sizes)
    return torch.empty_like(order).index_copy_(0, order, sorted_places), len(order) + int(padding.sum())


def _packed_scales(weight: QuantizedWeight) -> Tensor:
    if weight.zeros is None:
        return to_e8m0(weight.scales) if weight.element == "fp4" else weight.scales
    # The zero point replaces the scale's lowest byte, which is empty if the scale was stored in 16 bits.
    return weight.scales.contiguous().view(torch.int32) + 0x80 & ~0xFF | weight.zeros


def _by_strip(rows: Tensor) -> Tensor:
    """Lays [outputs, depth, ...] out as [strips, depth, STRIP, ...]."""
    padded = functional.pad(rows, (*[0] * (2 * rows.dim() - 1), -len(rows) % STRIP))
    return padded.unflatten(0, (-1, STRIP)).transpose(1, 2).clone(memory_format=torch.contiguous_format)


class GroupQuantizedMethod(LinearMethod):
    """Holds a checkpoint's codes for the CPU's kernel."""

    def __init__(self, weight_format: WeightFormat, in_float32: bool = False) -> None:
        self._format, self._form = weight_format, InputForm.FLOAT32 if in_float32 else InputForm.INT16

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        element, size = self._format.element, self._format.group_size
        split = replace(
            self._format, group_size=min(size or _MAX_GROUP_SIZES[element], _MAX_GROUP_SIZES[element])
        )
        return device.with_quantization(
            format=self._format.name,
            bits_per_weight=split.bits_per_weight(8 if element == "fp4" else 32),
            product="packed",
            method=f"a scale for each {size} inputs" if size else "a scale for each output",
        )

    def pack(
        self, weight: QuantizedWeight, bias: Tensor | None, sizes: Sequence[int]
    ) -> GroupQuantizedLinear:
        return GroupQuantizedLinear(weight, bias, self._form)


class Int8Method(LinearMethod):
    """Rounds plain weights to int8 as they load, for `--quantize int8`."""

    def __init__(self, has_int8_inputs: bool) -> None:
        self._layer = Int8VnniLinear if has_int8_inputs else Int8Linear

    def plan(self, device: DeviceSpec) -> DeviceSpec:
        return device.with_quantization(format="int8", product="packed", method="a scale for each output")

    def quantize(self, name: str, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        return self._layer(weight, bias)


class Int4Method(GroupQuantizedMethod):
    """Rounds plain weights as they load, for `--quantize int4`. The layers in `in_int8` get 8 bits."""

    def __init__(self, in_int8: Container[str]) -> None:
        # Groups of 64 would err more than llama.cpp's Q4_0.
        super().__init__(WeightFormat(element="int4", group_size=32))
        self._in_int8 = in_int8

    def quantize(self, name: str, weight: Tensor, bias: Tensor | None) -> PackedLinear:
        if name in self._in_int8:
            return Int8Linear(weight, bias)
        return GroupQuantizedLinear(round_to_int4(weight, self._format.group_size), bias, InputForm.INT8)
