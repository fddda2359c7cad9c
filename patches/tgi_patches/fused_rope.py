"""Replaces the rotary position embedding with the device's fused operator."""

import sys
from typing import Any

from torch import Tensor, nn

from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target
from tgi_patches.probe import functions_called

_FAMILIES = ("llama", "mistral", "mixtral", "qwen2")
_FUNCTION = "apply_rotary_pos_emb"
_TARGETS = tuple(Target.of(family, name) for family in _FAMILIES for name in (_FUNCTION, "rotate_half"))


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    return [model] if context.operators and any(target.applies_to(model) for target in _TARGETS) else []


def _apply(model: Any, _: Any, context: PatchContext, edits: Edits) -> None:
    assert context.operators is not None
    fused = context.operators.rotate

    def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        batch, _, tokens, dim = heads.shape
        cos, sin = (angles.expand(batch, tokens, dim).reshape(-1, 1, dim) for angles in (cos, sin))
        rotated = fused(heads.transpose(1, 2).flatten(0, 1), cos, sin)
        return rotated.unflatten(0, (batch, tokens)).transpose(1, 2)

    def rotate_both(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return rotate(query, cos, sin), rotate(key, cos, sin)

    edits.set(sys.modules[type(model).__module__], _FUNCTION, rotate_both)


PATCH = Patch(
    targets=_TARGETS,
    reason="the stock rotation is a chain of small operators, and the device has a fused one",
    releases=">=4.55",
    remove_when="transformers rotates with one operator of torch's, which a backend can fuse",
    find=_find,
    apply=_apply,
    examples=tuple(map(Example, _FAMILIES)),
    is_needed=lambda model: functions_called(model)["neg"] > 0,
    is_optimization=True,
)
