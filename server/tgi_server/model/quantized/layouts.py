"""Dequantizes one layer's tensors, in each supported format, to a float32 weight of [outputs, inputs]."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

LayerTensors = Mapping[str, Tensor]  # by the last part of the stored name, such as "qweight"

_WORD_BITS = 32
# AWQ's words hold their eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_UNPACK_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]


def used_tensors(method: str, stored: Collection[str]) -> list[str]:
    """Returns which of a layer's stored tensors make up its weight, or none if it is not quantized."""
    if method in ("gptq", "awq"):
        is_quantized = "qweight" in stored
        used = ["qweight", "qzeros", "scales", *["g_idx"] * (method == "gptq")]
    else:
        scale = "weight_scale" if "weight_scale" in stored else "weight_scale_inv"
        codes = "weight_packed" if "weight_packed" in stored else "weight"
        is_quantized = scale in stored and codes in stored
        used = [codes, scale, "weight_shape", "weight_zero_point", "weight_g_idx"]
    return [name for name in used if name in stored] if is_quantized else []


def gptq(tensors: LayerTensors, bits: int, group_size: int, zeros_minus_one: bool) -> Tensor:
    """Dequantizes GPTQ. Its first checkpoint format stores each zero point minus one."""
    codes, zeros = _unpack_bits(tensors["qweight"].T, bits), tensors["qzeros"].long()
    if zeros_minus_one:  # add to whole words, because a zero point of 0 borrowed from its neighbour
        zeros = zeros + sum(1 << shift for shift in range(0, _WORD_BITS, bits))
    groups = tensors["g_idx"] if "g_idx" in tensors else _group_indices(codes.shape[1], group_size)
    return _dequantize(codes, _unpack_bits(zeros, bits).T, tensors["scales"].T, groups)


def awq(tensors: LayerTensors, group_size: int) -> Tensor:
    codes, zeros = (
        _unpack_bits(tensors[name], 4).unflatten(1, (-1, 8))[..., _AWQ_UNPACK_ORDER].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _dequantize(codes, zeros, tensors["scales"].T, _group_indices(codes.shape[1], group_size))


def pack_quantized(tensors: LayerTensors, bits: int) -> Tensor:
    """Dequantizes compressed-tensors' pack-quantized format, which stores signed values with an offset."""
    outputs, inputs = tensors["weight_shape"].tolist()
    offset, zeros = 1 << (bits - 1), tensors.get("weight_zero_point")
    codes = _unpack_bits(tensors["weight_packed"], bits)[:, :inputs] - offset
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _unpack_bits(zeros.T, bits).T[:outputs] - offset
    return unpacked({**tensors, "weight": codes} | ({} if zeros is None else {"weight_zero_point": zeros}))


def unpacked(tensors: LayerTensors, block: Sequence[int] | None = None) -> Tensor:
    """Dequantizes one value per element, with a scale per tensor, output channel, group or block."""
    codes, scales = tensors["weight"], tensors.get("weight_scale", tensors.get("weight_scale_inv"))
    assert scales is not None
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}, which is not supported")
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    zeros = (
        tensors["weight_zero_point"].float().view(scales.shape) if "weight_zero_point" in tensors else None
    )
    height, width = block or (size // count for size, count in zip(codes.shape, scales.shape, strict=True))
    rows, groups = _group_indices(len(codes), height), tensors.get("weight_g_idx")
    if groups is None or groups.min() < 0:  # a negative index means that the inputs keep their order
        groups = _group_indices(codes.shape[1], width)
    return _dequantize(codes, None if zeros is None else zeros[rows], scales.float()[rows], groups)


def _unpack_bits(words: Tensor, bits: int) -> Tensor:
    """Unpacks 32-bit words along the last axis, lowest bits first."""
    shifts = torch.arange(0, _WORD_BITS, bits, dtype=words.dtype)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _group_indices(count: int, size: int) -> Tensor:
    return torch.arange(count) // (size if size > 0 else count)


def _dequantize(codes: Tensor, zeros: Tensor | None, scales: Tensor, groups: Tensor) -> Tensor:
    values = codes.float() if zeros is None else codes.float() - zeros.index_select(1, groups)
    return values * scales.float().index_select(1, groups)
