"""Routes Llama 4's tokens through `FusedMoE`. Its router scales an expert's input, and not its output."""

from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.experts import Activation
from tgi_patches.patch import Edits, Example, Patch, PatchContext, Target, find_target_modules
from tgi_patches.stacked_experts import unstack

_BLOCK = Target.of("llama4", "Llama4TextMoe")
_SIZES = {"num_local_experts": 4, "head_dim": 16, "intermediate_size_mlp": 24}


class _RoutedBlock(nn.Module):
    """Replaces the class of the stock block, which therefore keeps its layers and their names."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        rows = hidden_states.flatten(0, -2)
        logits = nn.functional.linear(rows, self.router.weight)
        best, expert_ids = logits.topk(1)
        routed = self.experts(rows * best.float().sigmoid().to(rows.dtype), expert_ids, torch.ones_like(best))
        return self.shared_expert(rows) + routed, logits


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    """Returns the blocks that send each token to one expert, as all released checkpoints do."""
    return [block for block in find_target_modules(model, (_BLOCK,)) if block.top_k == 1]


def _apply(model: Any, block: Any, context: PatchContext, edits: Edits) -> None:
    edits.set(block.experts, "is_transposed", True)
    edits.set(block, "experts", unstack(model, block.experts, Activation(block.experts.act_fn), context))
    edits.set(block, "__class__", _RoutedBlock)


PATCH = Patch(
    targets=(_BLOCK, Target.of("llama4", "Llama4Router"), Target.of("llama4", "Llama4TextExperts")),
    reason="the stock block runs every expert on every token, and its stacked experts cannot be sharded",
    releases=">=5.0.0.dev0",
    remove_when="Llama 4 uses transformers' experts interface",
    find=_find,
    apply=_apply,
    examples=(Example("llama4_text", _SIZES),),
    is_needed=lambda model: any(weight.dim() == 3 for weight in model.parameters()),
    is_optimization=True,
)
