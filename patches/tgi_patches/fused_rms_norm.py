"""RMSNorm as one fused operator."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tgi_patches.patch import FusedOperators, Patch, Target


def _make_replacement(operators: FusedOperators) -> Callable[..., Tensor]:
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return operators.rms_norm(hidden_states, self.weight, self.variance_epsilon)

    return forward


PATCH = Patch(
    targets=(
        Target("llama", "LlamaRMSNorm.forward"),
        Target("mistral", "MistralRMSNorm.forward"),
        Target("qwen2", "Qwen2RMSNorm.forward"),
    ),
    reason="the stock norm is a chain of small operators, and the card has one for it",
    releases=">=4.55,<6",
    can_go_when="transformers calls torch's rms_norm, and the bridge fuses that",
    make_replacement=_make_replacement,
)
