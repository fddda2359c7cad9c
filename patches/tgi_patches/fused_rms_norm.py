"""Replaces RMSNorm with the device's fused operator."""

from typing import Any

from torch import Tensor, nn

from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, find_target_modules
from tgi_patches.probe import functions_called

_FAMILIES = ("llama", "mistral", "mixtral", "qwen2")
_TARGETS = tuple(Target.of(family, f"{family.title()}RMSNorm.forward") for family in _FAMILIES)


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    """Returns at most one norm, because the patch replaces a method of its class."""
    return find_target_modules(model, _TARGETS)[:1] if context.operators else []


def _apply(model: Any, norm: Any, context: PatchContext, edits: Edits) -> None:
    assert context.operators is not None
    rms_norm = context.operators.rms_norm

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return rms_norm(hidden_states, self.weight, self.variance_epsilon)

    edits.set(type(norm), "forward", forward)


PATCH = Patch(
    targets=_TARGETS,
    reason="the stock norm is a chain of small operators, and the device has a fused one",
    releases=">=4.55",
    remove_when="transformers calls torch's rms_norm, which a backend can fuse",
    find=_find,
    apply=_apply,
    # A large epsilon makes any change in how it is used visible in the logits.
    examples=tuple(Example(family, {"rms_norm_eps": 0.01}) for family in _FAMILIES),
    is_needed=lambda model: not functions_called(model)["rms_norm"],
    is_optimization=True,
)
