"""Routes MoE tokens on static shapes in transformers 5, whose experts are slices of two stacked tensors."""

from typing import Any

from torch import Tensor, nn

from tgi_patches.experts import EXAMPLES, FAMILIES, ExpertDispatcher, Experts
from tgi_patches.patch import Edits, Patch, PatchContext, Target, find_target_modules

_TARGETS = tuple(Target.of(family, f"{prefix}Experts") for family, prefix in FAMILIES.items())
# Checkpoints use transformers 4's names, which differ for these families.
_CHECKPOINT_NAMES = {"mixtral": (".mlp.", ".block_sparse_moe.")}


class _Expert(nn.Module):
    """One expert, as three linear layers whose weights are views of the stacked tensors."""

    def __init__(self, names: tuple[str, ...], weights: tuple[Tensor, ...], activation: Any) -> None:
        super().__init__()
        self._names, self.activation = names, activation
        for name, weight in zip(names, weights, strict=True):
            layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
            layer.weight = nn.Parameter(weight, requires_grad=False)
            self.add_module(name, layer)

    def forward(self, hidden: Tensor) -> Tensor:
        gate, up, down = (getattr(self, name) for name in self._names)
        return down(self.activation(gate(hidden)) * up(hidden))


def _apply(model: Any, stack: Any, context: PatchContext, edits: Edits) -> None:
    family, dispatch = model.config.model_type, ExpertDispatcher(model, context)
    experts = Experts(
        _Expert(dispatch.layer_names, (*gate_and_up.chunk(2), down), stack.act_fn)
        for gate_and_up, down in zip(stack.gate_up_proj, stack.down_proj, strict=True)
    )
    block = next(module for module in model.modules() if getattr(module, "experts", None) is stack)
    experts.dispatch = dispatch
    edits.set(block, "experts", experts)
    if family in _CHECKPOINT_NAMES:
        edits.set(model, "stored_spelling", _CHECKPOINT_NAMES[family])


PATCH = Patch(
    targets=_TARGETS,
    reason="stock routing has data-dependent shapes, and stacked experts cannot be packed as linear layers",
    releases=">=5.0.0.dev0",
    remove_when="experts are linear layers again, routed on static shapes",
    find=lambda model, _: find_target_modules(model, _TARGETS),
    apply=_apply,
    examples=EXAMPLES,
    is_needed=lambda model: any(weight.dim() == 3 for weight in model.parameters()),
)
