"""Rotary position embedding as one fused operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tgi_patches.patch import FusedOperators, Patch, Target


def _make_replacement(operators: FusedOperators) -> Callable[..., Any]:
    def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, _, tokens, dim = heads.shape
        cos, sin = (angles.expand(batch, tokens, dim).reshape(-1, 1, dim) for angles in (cos, sin))
        rotated = operators.rotate(heads.transpose(1, 2).flatten(0, 1), cos, sin)
        return rotated.unflatten(0, (batch, tokens)).transpose(1, 2)

    def apply_rotary_pos_emb(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate(query, cos, sin), rotate(key, cos, sin)

    return apply_rotary_pos_emb


PATCH = Patch(
    targets=tuple(Target(family, "apply_rotary_pos_emb") for family in ("llama", "mistral", "qwen2")),
    reason="the stock rotation slices, negates and joins, and the card has one operator for it",
    releases=">=4.55,<6",
    can_go_when="transformers can take a device's rotary kernel without fetching it from the Hub",
    make_replacement=_make_replacement,
)
