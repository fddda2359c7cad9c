"""`FusedMoE`, and the probe examples that the mixture-of-experts (MoE) patches share."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tgi_patches.patch import Example, PatchContext

# These are the names of an expert's gate, up and down projections in checkpoints and in transformers 4.
_LAYER_NAMES = {"mixtral": ("w1", "w3", "w2")}
_DEFAULT_LAYER_NAMES = ("gate_proj", "up_proj", "down_proj")
_PLAIN_ACTIVATIONS = ("silu", "relu", "gelu_pytorch_tanh")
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
    Example("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    Example("mixtral", {"num_local_experts": 4}),
    Example("qwen2_moe", _QWEN | {"shared_expert_intermediate_size": 8}),
    Example("qwen3_moe", _QWEN | {"norm_topk_prob": True}),
)


class Activation(nn.Module):
    """What an expert usually computes between its projections, with or without a gate."""

    def __init__(self, function: nn.Module) -> None:
        super().__init__()
        self.function = function

    @property
    def gate_name(self) -> str | None:
        """The config's name for the function on the gate, if a fused operator may know it."""
        return next((name for name in _PLAIN_ACTIVATIONS if type(ACT2FN[name]) is type(self.function)), None)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return self.function(gate) if up is None else self.function(gate) * up


def layer_names(model: Any) -> tuple[str, ...]:
    return _LAYER_NAMES.get(model.config.model_type, _DEFAULT_LAYER_NAMES)


class FusedMoE(nn.ModuleList):
    """A block's experts, with the signature that transformers 5 gives them. Ranks sum its output once.

    It runs them on static shapes, and sums their outputs by routing weight. Each expert is a module of
    ordinary linear layers, so packing, quantization, LoRA and tensor parallelism apply to them.
    """

    class Settings:
        """How the experts are run. It is no module, since the list may hold only experts."""

        def __init__(self, names: tuple[str, ...], activation: Activation, context: PatchContext) -> None:
            self.layer_names = names  # the gate if there is one, the up projection, and the down projection
            self.activation = activation
            self.gate_name = activation.gate_name if len(names) > 2 else None
            self.fused = context.operators and context.operators.experts
            self.grouped_linear = context.grouped_linear
            self.first_expert = 0  # the router's number for the first expert that this rank has

    settings: Settings

    def keep(self, numbers: range) -> None:
        """Removes the other ranks' experts, which then add nothing here. The rest keep their names."""
        self.settings.first_expert = numbers.start
        for name in [name for name in self._modules if int(name) not in numbers]:
            delattr(self, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`top_k_index` and `top_k_weights` are [tokens, top_k]."""
        settings, first = self.settings, self.settings.first_expert
        output = None
        if settings.fused and settings.gate_name:
            gate, _, down = settings.layer_names
            layers = [(getattr(expert, gate), getattr(expert, down)) for expert in self]
            output = settings.fused(
                layers, hidden_states, top_k_index, top_k_weights, settings.gate_name, first
            )
        elif settings.grouped_linear:
            output = self._run_grouped(
                hidden_states, top_k_index - first if first else top_k_index, top_k_weights
            )
        if output is None:
            return _run_all_experts(enumerate(self, first), hidden_states, top_k_index, top_k_weights)
        return output

    def _run_grouped(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor | None:
        """Runs each token through its own experts, or returns None if the device cannot."""
        settings, (*inputs, down) = self.settings, self.settings.layer_names
        assert settings.grouped_linear is not None
        firsts = [getattr(expert, inputs[0]) for expert in self]
        if len(inputs) > 1:  # the gate holds the product that it shares with the up projection
            if any(not hasattr(getattr(expert, name), "whole") for expert in self for name in inputs):
                return None  # one of them is wrapped, as by LoRA, or they are not joined
            firsts = [layer.whole for layer in firsts]
        if (projected := settings.grouped_linear(firsts, hidden, expert_ids)) is None:
            return None
        activated = settings.activation(*projected.chunk(len(inputs), -1))
        outputs = settings.grouped_linear([getattr(expert, down) for expert in self], activated, expert_ids)
        return None if outputs is None else (outputs * weights[..., None]).sum(1).to(hidden.dtype)


def _run_all_experts(
    experts: Iterable[tuple[int, nn.Module]], hidden: Tensor, expert_ids: Tensor, weights: Tensor
) -> Tensor:
    """Runs every expert on every token, and masks out the experts that were not selected."""
    total = torch.zeros_like(hidden)
    for index, expert in experts:
        is_selected = expert_ids == index
        weight = (weights * is_selected).sum(-1, keepdim=True)
        # Multiplying by zero is not enough, because an expert may overflow on another expert's token.
        contribution = torch.where(is_selected.any(-1, keepdim=True), expert(hidden) * weight, 0)
        total = total + contribution.to(total.dtype)
    return total
