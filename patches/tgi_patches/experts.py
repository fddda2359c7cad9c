"""What the two patches for experts share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.patch import Example, Setting

# Each family, and how the names of its classes start.
FAMILIES = {
    "mixtral": "Mixtral",
    "qwen2_moe": "Qwen2Moe",
    "qwen3_moe": "Qwen3Moe",
    "deepseek_v2": "DeepseekV2",
    "deepseek_v3": "DeepseekV3",
}
# An expert's gate, up and down layers, as checkpoints and transformers 4 name them.
_STORED_LAYERS = {"mixtral": ("w1", "w3", "w2")}
_USUAL_LAYERS = ("gate_proj", "up_proj", "down_proj")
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


class Mixer:
    """`chosen` and `weights` are [tokens, experts for each]."""

    def __init__(self, model: Any, setting: Setting) -> None:
        self.layer_names = _STORED_LAYERS.get(model.config.model_type, _USUAL_LAYERS)
        self._fused = setting.operators and setting.operators.experts
        self._activation = model.config.hidden_act

    def __call__(
        self, experts: Iterable[nn.Module], hidden: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        if self._fused:
            gate, _, down = self.layer_names
            layers = [(getattr(expert, gate), getattr(expert, down)) for expert in experts]
            if (output := self._fused(layers, hidden, chosen, weights, self._activation)) is not None:
                return output
        return _mix_densely(experts, hidden, chosen, weights)


def _mix_densely(experts: Iterable[nn.Module], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every expert runs on every token."""
    total = torch.zeros_like(hidden)
    for index, expert in enumerate(experts):
        is_chosen = chosen == index
        weight = (weights * is_chosen).sum(-1, keepdim=True)
        # Not times zero: an expert may overflow on a token that it was never trained for.
        share = torch.where(is_chosen.any(-1, keepdim=True), expert(hidden) * weight, 0)
        total = total + share.to(total.dtype)
    return total
