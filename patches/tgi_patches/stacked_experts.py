"""Static routing for transformers 5, whose experts are slices of two tensors."""

from typing import Any

from torch import Tensor, nn

from tgi_patches.experts import EXAMPLES, FAMILIES, Mixer
from tgi_patches.patch import Edits, Patch, Setting, Target, parts_named

_TARGETS = tuple(Target.of(family, f"{prefix}Experts") for family, prefix in FAMILIES.items())
# Checkpoints store each expert apart, as transformers 4 held them.
_STORED_BLOCKS = {"mixtral": (".mlp.", ".block_sparse_moe.")}


class _Expert(nn.Module):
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


class _Experts(nn.ModuleList):
    mix: Mixer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.mix(self, hidden_states, top_k_index, top_k_weights)


def _apply(model: Any, stack: Any, setting: Setting, edits: Edits) -> None:
    family, mix = model.config.model_type, Mixer(model, setting)
    experts = _Experts(
        _Expert(mix.layer_names, (*gate_and_up.chunk(2), down), stack.act_fn)
        for gate_and_up, down in zip(stack.gate_up_proj, stack.down_proj, strict=True)
    )
    block = next(part for part in model.modules() if getattr(part, "experts", None) is stack)
    experts.mix = mix
    edits.set(block, "experts", experts)
    if family in _STORED_BLOCKS:
        edits.set(model, "stored_spelling", _STORED_BLOCKS[family])


PATCH = Patch(
    targets=_TARGETS,
    reason="stock experts are routed by shapes that depend on the data, and are not linear layers to pack",
    releases=">=5.0.0.dev0",
    can_go_when="experts are linear layers again, routed on static shapes",
    find=lambda model, _: parts_named(model, _TARGETS),
    apply=_apply,
    examples=EXAMPLES,
    is_needed=lambda model: any(weight.dim() == 3 for weight in model.parameters()),
)
