"""Computes the rotary embedding of DeepSeek 2 and Llama 4 without complex numbers."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.experts import DEEPSEEK
from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, find_target_modules
from tgi_patches.probe import functions_called

_FUNCTION = "apply_rotary_emb"
_ROTARIES = {"deepseek_v2": "DeepseekV2RotaryEmbedding", "llama4": "Llama4TextRotaryEmbedding"}
_TARGETS = tuple(
    Target.of(family, name)
    for family, rotary in _ROTARIES.items()
    for name in (f"{rotary}.forward", _FUNCTION)
)
LLAMA_4 = {"head_dim": 16, "intermediate_size_mlp": 24, "moe_layers": []}


class _RealRotary(nn.Module):
    def forward(self: Any, hidden: Tensor, position_ids: Tensor) -> Tensor:
        angles = position_ids[..., None].float() * self.inv_freq.float()
        return torch.cat([angles.cos(), angles.sin()], -1) * self.attention_scaling


def _rotate_both(head_axis: int, stock: Any, query: Tensor, key: Tensor, angles: Any) -> Any:
    """Rotates adjacent pairs of channels.

    The result has all real parts first and then all imaginary parts. The query and the key are permuted
    alike, so their dot product is unchanged.
    """
    if not isinstance(angles, Tensor) or angles.is_complex():  # the process may also hold an unpatched model
        return stock(query, key, angles)
    cos, sin = angles.unsqueeze(head_axis).chunk(2, -1)

    def rotate(heads: Tensor) -> Tensor:
        real, imaginary = heads.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).to(heads.dtype)

    return rotate(query), rotate(key)


_ROTATIONS = {
    _ROTARIES["deepseek_v2"]: partial(_rotate_both, 1),
    _ROTARIES["llama4"]: partial(_rotate_both, 2),
}


def _apply(model: Any, rotary: Any, context: PatchContext, edits: Edits) -> None:
    stock = type(rotary)
    edits.intercept(sys.modules[stock.__module__], _FUNCTION, _ROTATIONS[stock.__name__])
    edits.set(rotary, "__class__", _RealRotary)


PATCH = Patch(
    targets=_TARGETS,
    reason="the stock rotation multiplies complex numbers, which Gaudi does not support",
    releases=">=5.0.0.dev0",
    remove_when="these families rotate with a cosine and a sine, as DeepSeek 3 does",
    find=lambda model, _: find_target_modules(model, _TARGETS),
    apply=_apply,
    examples=(Example("deepseek_v2", DEEPSEEK), Example("llama4_text", LLAMA_4)),
    is_needed=lambda model: functions_called(model)["polar"] > 0,
)
