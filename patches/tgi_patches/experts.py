"""The routing code and the probe examples that the two mixture-of-experts (MoE) patches share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.patch import Example, PatchContext

# This maps each MoE family to the prefix of its class names.
FAMILIES = {
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2Moe",
    "qwen3_moe": "Qwen3Moe",
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
}
# These are the names of an expert's gate, up and down projections in checkpoints and in transformers 4.
_LAYER_NAMES = {"mixtral": ("w1", "w3", "w2")}
_DEFAULT_LAYER_NAMES = ("gate_proj", "up_proj", "down_proj")
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
DEEPSEEK = {
    "num_key_value_heads": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 8,
    "first_k_dense_replace": 0,
    **dict.fromkeys(("q_lora_rank", "kv_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
}
EXAMPLES = (
    Example("deepseek_v2", DEEPSEEK),
    Example("deepseek_v3", DEEPSEEK),
    Example("mixtral", {"num_local_experts": 4}),
    Example("qwen2_moe", _QWEN | {"shared_expert_intermediate_size": 8}),
    Example("qwen3_moe", _QWEN | {"norm_topk_prob": True}),
)


class ExpertDispatcher:
    """Runs the experts on static shapes, and sums their outputs by routing weight.

    It uses the device's fused operator where that applies. `expert_ids` and `weights` are [tokens, top_k].
    """

    def __init__(self, model: Any, context: PatchContext) -> None:
        self.layer_names = _LAYER_NAMES.get(model.config.model_type, _DEFAULT_LAYER_NAMES)
        self._fused = context.operators and context.operators.experts
        self._activation = model.config.hidden_act

    def __call__(
        self, experts: Iterable[nn.Module], hidden: Tensor, expert_ids: Tensor, weights: Tensor
    ) -> Tensor:
        if self._fused:
            gate, _, down = self.layer_names
            layers = [(getattr(expert, gate), getattr(expert, down)) for expert in experts]
            if (output := self._fused(layers, hidden, expert_ids, weights, self._activation)) is not None:
                return output
        return _run_all_experts(experts, hidden, expert_ids, weights)


class Experts(nn.ModuleList):
    """A block's experts, with the signature that transformers 5 gives them. Ranks sum its output once."""

    dispatch: ExpertDispatcher

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.dispatch(self, hidden_states, top_k_index, top_k_weights)


def _run_all_experts(
    experts: Iterable[nn.Module], hidden: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """Runs every expert on every token, and masks out the experts that were not selected."""
    total = torch.zeros_like(hidden)
    for index, expert in enumerate(experts):
        is_selected = expert_ids == index
        weight = (weights * is_selected).sum(-1, keepdim=True)
        # Multiplying by zero is not enough, because an expert may overflow on a token that is not routed to
        # it.
        contribution = torch.where(is_selected.any(-1, keepdim=True), expert(hidden) * weight, 0)
        total = total + contribution.to(total.dtype)
    return total
