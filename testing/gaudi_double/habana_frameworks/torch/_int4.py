"""The card's conversion of 4-bit weights."""

import torch

from habana_frameworks import CARD
from habana_frameworks.torch._library import define


def _unpack(words):
    """Eight codes fill a word along the outputs, lowest bits first."""
    assert (words.dtype, words.dim()) == (torch.int32, 2)
    return (words[..., None] >> torch.arange(0, 32, 4, device=words.device) & 15).flatten(1)


def convert(input, scale, zero_point, out_dtype, group_index=None, disable_fp8_clipping=False):
    assert CARD.get("name") != "GAUDI", "the first Gaudi has no 4-bit operator"
    assert scale.dtype == out_dtype in (torch.bfloat16, torch.float32)
    assert zero_point is not None, "groups fail to compile without zero points"
    codes, zeros = _unpack(input), _unpack(zero_point)
    assert zeros.shape == scale.shape == (len(scale), codes.shape[1])
    if group_index is None:
        assert not len(codes) % len(scale)
        group_index = torch.arange(len(codes), device=input.device).int() // (len(codes) // len(scale))
    assert (group_index.dtype, len(group_index)) == (torch.int32, len(codes))
    return (codes - zeros[group_index]).to(out_dtype) * scale[group_index]


define(
    "convert_from_uint4",
    "(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype, Tensor? group_index=None, *, "
    "bool disable_fp8_clipping=False) -> Tensor",
    convert,
)
