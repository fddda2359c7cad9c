"""From each format's tensors to a float32 weight, [outputs, inputs]. Parts are those of one layer."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

Parts = Mapping[str, Tensor]

_WORD_BITS = 32
# AWQ's words hold their eight outputs in the order 0, 2, 4, 6, 1, 3, 5, 7.
_AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]


def used_parts(method: str, stored: Collection[str]) -> list[str]:
    """Those of a layer's stored tensors that make its weight. Empty if the layer is not quantized."""
    if method in ("gptq", "awq"):
        is_quantized, used = (
            "qweight" in stored,
            ["qweight", "qzeros", "scales", *["g_idx"] * (method == "gptq")],
        )
    else:
        scale = "weight_scale" if "weight_scale" in stored else "weight_scale_inv"
        codes = "weight_packed" if "weight_packed" in stored else "weight"
        is_quantized = scale in stored and codes in stored
        used = [codes, scale, "weight_shape", "weight_zero_point", "weight_g_idx"]
    return [part for part in used if part in stored] if is_quantized else []


def gptq(parts: Parts, bits: int, group_size: int, zeros_less_one: bool) -> Tensor:
    codes, zeros = _fields(parts["qweight"].T, bits), parts["qzeros"].long()
    if zeros_less_one:  # by the word, as a zero of 0 has borrowed from its neighbour
        zeros = zeros + sum(1 << shift for shift in range(0, _WORD_BITS, bits))
    groups = parts["g_idx"] if "g_idx" in parts else _groups(codes.shape[1], group_size)
    return _scaled(codes, _fields(zeros, bits).T, parts["scales"].T, groups)


def awq(parts: Parts, group_size: int) -> Tensor:
    codes, zeros = (
        _fields(parts[name], 4).unflatten(1, (-1, 8))[..., _AWQ_FIELDS].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return _scaled(codes, zeros, parts["scales"].T, _groups(codes.shape[1], group_size))


def packed_integers(parts: Parts, bits: int) -> Tensor:
    """compressed-tensors' pack-quantized. Codes and zeros are signed, and stored with an offset."""
    outputs, inputs = parts["weight_shape"].tolist()
    offset, zeros = 1 << (bits - 1), parts.get("weight_zero_point")
    codes = _fields(parts["weight_packed"], bits)[:, :inputs] - offset
    if zeros is not None and zeros.dtype == torch.int32:
        zeros = _fields(zeros.T, bits).T[:outputs] - offset
    return plain_codes({**parts, "weight": codes} | ({} if zeros is None else {"weight_zero_point": zeros}))


def plain_codes(parts: Parts, block: Sequence[int] | None = None) -> Tensor:
    """A code for each value, and a scale for the tensor, or for each output, group or block."""
    codes, scales = parts["weight"], parts.get("weight_scale", parts.get("weight_scale_inv"))
    assert scales is not None
    if not scales.is_floating_point():
        raise ValueError(f"its scales are {scales.dtype}, which is not supported")
    scales = scales.reshape(len(scales) if scales.dim() else 1, -1)
    zeros = parts["weight_zero_point"].float().view(scales.shape) if "weight_zero_point" in parts else None
    height, width = block or (size // count for size, count in zip(codes.shape, scales.shape, strict=True))
    rows, groups = _groups(len(codes), height), parts.get("weight_g_idx")
    if groups is None or groups.min() < 0:  # as it is left where the inputs keep their order
        groups = _groups(codes.shape[1], width)
    return _scaled(codes, None if zeros is None else zeros[rows], scales.float()[rows], groups)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Along the last axis, the lowest bits first."""
    shifts = torch.arange(0, _WORD_BITS, bits, dtype=words.dtype)
    return ((words[..., None] >> shifts) & ((1 << bits) - 1)).flatten(-2)


def _groups(count: int, size: int) -> Tensor:
    return torch.arange(count) // (size if size > 0 else count)


def _scaled(codes: Tensor, zeros: Tensor | None, scales: Tensor, groups: Tensor) -> Tensor:
    values = codes.float() if zeros is None else codes.float() - zeros.index_select(1, groups)
    return values * scales.float().index_select(1, groups)
