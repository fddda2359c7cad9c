"""Routes MoE tokens on static shapes in transformers 4, where a block holds a list of experts."""

from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.experts import EXAMPLES, Activation, FusedMoE, layer_names
from tgi_patches.patch import Edits, Patch, PatchContext, Target, find_target_modules
from tgi_patches.probe import functions_called

# In these releases, Qwen2-MoE bypasses the attention interface and cannot be served at all.
_FAMILIES = {"mixtral": "Mixtral", "qwen3_moe": "Qwen3Moe"}
_TARGETS = tuple(Target.of(family, f"{prefix}SparseMoeBlock") for family, prefix in _FAMILIES.items())


class _StaticBlock(nn.Module):
    """Replaces the class of a stock MoE block, which therefore keeps its layers and their names."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.flatten(0, 1)
        router_logits = self.gate(rows)
        weights, expert_ids = router_logits.softmax(-1, dtype=torch.float32).topk(self.top_k)
        if getattr(self, "norm_topk_prob", True):
            weights = weights / weights.sum(-1, keepdim=True)
        output = self.experts(rows, expert_ids, weights.to(rows.dtype))
        return output.view(hidden_states.shape), router_logits


def _apply(model: Any, block: Any, context: PatchContext, edits: Edits) -> None:
    edits.set(block, "__class__", _StaticBlock)
    edits.set(block.experts, "__class__", FusedMoE)
    activation = Activation(block.experts[0].act_fn)
    edits.set(block.experts, "settings", FusedMoE.Settings(layer_names(model), activation, context))


PATCH = Patch(
    targets=_TARGETS,
    reason="stock routing gathers each expert's tokens, so its shapes depend on the data",
    releases=">=4.55,<5.0.0.dev0",
    remove_when="transformers 4 is no longer supported",
    find=lambda model, _: find_target_modules(model, _TARGETS),
    apply=_apply,
    examples=tuple(example for example in EXAMPLES if example.family in _FAMILIES),
    is_needed=lambda model: functions_called(model)["nonzero"] > 0,
)
