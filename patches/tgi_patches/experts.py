"""What the two patches for experts share."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from tgi_patches.patch import Example

# Each family, and how the names of its classes start.
FAMILIES = {"mixtral": "Mixtral", "qwen2_moe": "Qwen2Moe", "qwen3_moe": "Qwen3Moe"}
_QWEN = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
EXAMPLES = (
    Example("mixtral", {"num_local_experts": 4}),
    Example("qwen2_moe", _QWEN | {"shared_expert_intermediate_size": 8}),
    Example("qwen3_moe", _QWEN | {"norm_topk_prob": True}),
)


def mix(experts: Iterable[nn.Module], hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Every expert runs on every token. `chosen` and `weights` are [tokens, experts for each]."""
    total = torch.zeros_like(hidden)
    for index, expert in enumerate(experts):
        is_chosen = chosen == index
        weight = (weights * is_chosen).sum(-1, keepdim=True)
        # Not times zero: an expert may overflow on a token that it was never trained for.
        share = torch.where(is_chosen.any(-1, keepdim=True), expert(hidden) * weight, 0)
        total = total + share.to(total.dtype)
    return total
