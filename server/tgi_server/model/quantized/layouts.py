"""Reads one layer's tensors, in each supported format, as a `QuantizedWeight`."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from tgi_server.layers.quantization.weight import QuantizedWeight, from_e8m0, group_indices, unpack_bits
from tgi_server.planner.specs import MXFP4_GROUP_SIZE, Element

LayerTensors = Mapping[str, Tensor]  # by the last part of the stored name, such as "qweight"

_WORD_BITS = 32
# AWQ's words hold their eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_UNPACK_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
_GPTQ_PARTS = ("qweight", "qzeros", "scales")
_OTHER_PARTS = ("weight_shape", "weight_zero_point", "weight_g_idx", "input_scale", "activation_scale")
# What follows the name of a stack of experts in the name of each of its parts.
_STACK_PARTS = {
    "mxfp4": {"blocks": "_blocks", "scales": "_scales"},
    "fp8": {"weight": "", "weight_scale_inv": "_scale_inv", "activation_scale": "_activation_scale"},
}


def quantized_weights(method: str, names: Collection[str]) -> dict[str, dict[str, str]]:
    """Returns the stored name of each part of each quantized weight, by the name that it has when plain."""
    layers, found = defaultdict(list), {}
    for name in names:
        layer, _, part = name.rpartition(".")
        layers[layer].append(part)
    for layer, parts in layers.items():
        if used := _used_parts(method, parts):
            found[f"{layer}.weight"] = {part: f"{layer}.{part}" for part in used}
        elif layer.endswith(".experts") and method in _STACK_PARTS:
            for stack in (f"{layer}.{name}" for name in ("gate_up_proj", "up_proj", "down_proj")):
                stored = {
                    part: stack + end for part, end in _STACK_PARTS[method].items() if stack + end in names
                }
                found |= {stack: stored} if len(stored) > 1 else {}
    return found


def _used_parts(method: str, stored: Collection[str]) -> list[str]:
    """Returns which of a layer's stored tensors make up its weight, or none if it is not quantized."""
    if method in ("gptq", "awq"):
        is_quantized = "qweight" in stored
        used = [*_GPTQ_PARTS, *["g_idx"] * (method == "gptq")]
    else:
        scale = "weight_scale" if "weight_scale" in stored else "weight_scale_inv"
        codes = "weight_packed" if "weight_packed" in stored else "weight"
        is_quantized = scale in stored and codes in stored
        used = [codes, scale, *_OTHER_PARTS]
    return [name for name in used if name in stored] if is_quantized else []


def gptq(tensors: LayerTensors, bits: int, group_size: int, zeros_minus_one: bool) -> QuantizedWeight:
    """Reads GPTQ. Its first checkpoint format stores each zero point minus one."""
    codes, zeros = _unpack_words(tensors["qweight"].T, bits), tensors["qzeros"].long()
    if zeros_minus_one:  # add to whole words, because a zero point of 0 borrowed from its neighbour
        zeros = zeros + sum(1 << shift for shift in range(0, _WORD_BITS, bits))
    groups = tensors["g_idx"] if "g_idx" in tensors else group_indices(codes.shape[1], group_size)
    return _checked(_integer(bits), codes, tensors["scales"].T, _unpack_words(zeros, bits).T, groups)


def awq(tensors: LayerTensors, group_size: int) -> QuantizedWeight:
    codes, zeros = (
        _unpack_words(tensors[name], 4).unflatten(1, (-1, 8))[..., _AWQ_UNPACK_ORDER].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _checked("int4", codes, tensors["scales"].T, zeros, group_indices(codes.shape[1], group_size))


def mxfp4(tensors: LayerTensors) -> QuantizedWeight:
    codes = unpack_bits(tensors["blocks"].flatten(1), 4)
    groups = group_indices(codes.shape[1], MXFP4_GROUP_SIZE)
    return _checked("fp4", codes, from_e8m0(tensors["scales"]), None, groups)


def pack_quantized(tensors: LayerTensors, bits: int) -> QuantizedWeight:
    """Reads compressed-tensors' pack-quantized format, which stores signed values with an offset."""
    outputs, inputs = tensors["weight_shape"].tolist()
    codes, zeros = _unpack_words(tensors["weight_packed"], bits)[:, :inputs], tensors.get("weight_zero_point")
    if zeros is not None:
        is_packed = zeros.dtype == torch.int32
        zeros = _unpack_words(zeros.T, bits).T[:outputs] if is_packed else _unsigned(zeros, bits)
    return _with_scales(_integer(bits), codes, zeros, 1 << bits - 1, tensors, None)


def unpacked(tensors: LayerTensors, block: Sequence[int] | None = None, bits: int = 8) -> QuantizedWeight:
    """Reads one value for each element, with a scale for the tensor, or each output, group or block."""
    codes, zeros = tensors["weight"], tensors.get("weight_zero_point")
    if codes.dtype == torch.int8:
        zeros = None if zeros is None else _unsigned(zeros, bits)
        return _with_scales(_integer(bits), _unsigned(codes, bits), zeros, 1 << bits - 1, tensors, block)
    if codes.dtype != torch.float8_e4m3fn or (zeros is not None and zeros.float().any()):
        raise ValueError(f"its weight is {codes.dtype}, and neither int8 nor symmetric E4M3")
    weight = _with_scales("fp8", codes.view(torch.uint8), None, None, tensors, block)
    scale = tensors.get("input_scale", tensors.get("activation_scale"))
    return weight if scale is None else weight._replace(input_scale=scale.float().max().item())


def _with_scales(
    element: Element,
    codes: Tensor,
    zeros: Tensor | None,
    symmetric_zero: int | None,
    tensors: LayerTensors,
    block: Sequence[int] | None,
) -> QuantizedWeight:
    scales = tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    if scales is None or not scales.is_floating_point():
        raise ValueError("its scales are not floats")
    scales = scales.float().reshape(len(scales) if scales.dim() else 1, -1)
    if zeros is None and symmetric_zero is not None:
        zeros = torch.full(scales.shape, symmetric_zero, dtype=torch.uint8)
    height, width = block or (size // count for size, count in zip(codes.shape, scales.shape, strict=True))
    rows, groups = group_indices(len(codes), height), tensors.get("weight_g_idx")
    if groups is None or groups.min() < 0:  # a negative index means that the inputs keep their order
        groups = group_indices(codes.shape[1], width)
    if rows[-1] != len(scales) - 1:
        raise ValueError(f"its {len(codes)} outputs do not fit its scales of {tuple(scales.shape)}")
    zeros = None if zeros is None else zeros.reshape(scales.shape)[rows]
    return _checked(element, codes, scales[rows], zeros, groups)


def _checked(
    element: Element, codes: Tensor, scales: Tensor, zeros: Tensor | None, groups: Tensor
) -> QuantizedWeight:
    """Returns the weight if its parts fit each other, since the kernels trust their sizes."""
    fits = (
        codes.dim() == scales.dim() == 2
        and codes.shape == (len(scales), *groups.shape)
        and (zeros is None or zeros.shape == scales.shape)
        and groups.min() >= 0
        and groups.max() == scales.shape[1] - 1
    )
    if not fits:
        raise ValueError(f"its codes of {tuple(codes.shape)} do not fit its scales of {tuple(scales.shape)}")
    return QuantizedWeight(element, codes.contiguous(), scales.float(), zeros, groups.long())


def _integer(bits: int) -> Element:
    return "int8" if bits == 8 else "int4"


def _unsigned(values: Tensor, bits: int) -> Tensor:
    shifted = values.short() + (1 << bits - 1)
    if shifted.min() < 0 or shifted.max() >= 1 << bits:
        raise ValueError(f"its codes have more than {bits} bits")
    return shifted.to(torch.uint8)


def _unpack_words(words: Tensor, bits: int) -> Tensor:
    """Unpacks 32-bit words along the last axis, lowest bits first."""
    return unpack_bits(words.int().clone(memory_format=torch.contiguous_format).view(torch.uint8), bits)
