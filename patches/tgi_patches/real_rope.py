"""Computes DeepSeek-V2's rotary embedding without complex numbers."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.experts import DEEPSEEK
from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, find_target_modules
from tgi_patches.probe import functions_called

_FUNCTION = "apply_rotary_emb"
_TARGETS = tuple(Target.of("deepseek_v2", name) for name in ("DeepseekV2RotaryEmbedding.forward", _FUNCTION))


class _RealRotary(nn.Module):
    def forward(self: Any, hidden: Tensor, position_ids: Tensor) -> Tensor:
        angles = position_ids[..., None].float() * self.inv_freq.float()
        return torch.cat([angles.cos(), angles.sin()], -1) * self.attention_scaling


def _rotate_both(query: Tensor, key: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
    """Rotates adjacent pairs of channels.

    The result has all real parts first and then all imaginary parts. The query and the key are permuted
    alike, so their dot product is unchanged.
    """
    cos, sin = angles[:, None].chunk(2, -1)

    def rotate(heads: Tensor) -> Tensor:
        real, imaginary = heads.unflatten(-1, (-1, 2)).unbind(-1)
        return torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).to(heads.dtype)

    return rotate(query), rotate(key)


def _apply(model: Any, rotary: Any, context: PatchContext, edits: Edits) -> None:
    edits.set(rotary, "__class__", _RealRotary)
    module = sys.modules[type(model).__module__]
    stock = getattr(vars(module)[_FUNCTION], "stock", vars(module)[_FUNCTION])

    def rotate(query: Tensor, key: Tensor, angles: Tensor) -> Any:
        """Keeps the stock function for complex angles, as the process may also hold an unpatched model."""
        return (stock if angles.is_complex() else _rotate_both)(query, key, angles)

    vars(rotate)["stock"] = stock
    edits.set(module, _FUNCTION, rotate)


PATCH = Patch(
    targets=_TARGETS,
    reason="the stock rotation multiplies complex numbers, which Gaudi does not support",
    releases=">=5.0.0.dev0",
    remove_when="DeepSeek 2 rotates with a cosine and a sine, as DeepSeek 3 does",
    find=lambda model, _: find_target_modules(model, _TARGETS),
    apply=_apply,
    examples=(Example("deepseek_v2", DEEPSEEK),),
    is_needed=lambda model: functions_called(model)["polar"] > 0,
)
