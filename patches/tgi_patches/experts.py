"""`FusedMoE`, and the probe examples that the mixture-of-experts (MoE) patches share."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import ACT2FN

from tgi_patches.patch import Example, Gate, PatchContext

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
    def gate(self) -> Gate | None:
        """The activation as a fused operator names it, or None if it is not a plain one."""
        names = (name for name in _PLAIN_ACTIVATIONS if type(ACT2FN[name]) is type(self.function))
        return next(map(Gate, names), None)

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return self.function(gate) if up is None else self.function(gate) * up


def layer_names(model: Any) -> tuple[str, ...]:
    return _LAYER_NAMES.get(model.config.get_text_config().model_type, _DEFAULT_LAYER_NAMES)


class FusedMoE(nn.ModuleList):
    """A block's experts, with the signature that transformers 5 gives them. Ranks sum its output once.

    It runs them on static shapes, and sums their outputs by routing weight. Each expert is a module of
    ordinary linear layers, so packing, quantization, LoRA and tensor parallelism apply to them.
    """

    class Settings:
        """How the experts are run. It is no module, so that it adds no names to the model."""

        def __init__(
            self,
            names: tuple[str, ...],
            activation: Activation,
            context: PatchContext,
            output_norm: Callable[[Tensor, Tensor], Tensor] | None = None,
        ) -> None:
            self.layer_names = names  # the gate if there is one, the up projection, and the down projection
            self.activation = activation
            self.output_norm = output_norm  # takes rows of the experts' outputs, and each row's expert id
            self.gate = activation.gate if len(names) > 2 and output_norm is None else None
            self.fused = context.operators and context.operators.experts
            self.grouped_linear = context.grouped_linear
            self.first_expert = 0  # the router's number for the first expert that this rank has

    settings: Settings

    def __iter__(self) -> Iterator[Any]:
        """Yields the experts, and not the norm that they may share."""
        return iter([module for name, module in self._modules.items() if name.isdigit()])

    def keep(self, numbers: range) -> None:
        """Removes the other ranks' experts, which then add nothing here. The rest keep their names."""
        self.settings.first_expert = numbers.start
        for name in [name for name in self._modules if name.isdigit() and int(name) not in numbers]:
            delattr(self, name)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`top_k_index` and `top_k_weights` are [tokens, top_k]."""
        settings, first = self.settings, self.settings.first_expert
        output = None
        if settings.fused and settings.gate:
            gate, _, down = settings.layer_names
            layers = [(getattr(expert, gate), getattr(expert, down)) for expert in self]
            output = settings.fused(layers, hidden_states, top_k_index, top_k_weights, settings.gate, first)
        elif settings.grouped_linear:
            output = self._run_grouped(hidden_states, top_k_index, top_k_weights)
        return _run_all_experts(self, hidden_states, top_k_index, top_k_weights) if output is None else output

    def _run_grouped(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor | None:
        """Runs each token through its own experts, or returns None if the device cannot."""
        settings, (*inputs, down) = self.settings, self.settings.layer_names
        assert settings.grouped_linear is not None
        firsts = [getattr(expert, inputs[0]) for expert in self]
        if len(inputs) > 1:  # the gate holds the product that it shares with the up projection
            if any(not hasattr(getattr(expert, name), "whole") for expert in self for name in inputs):
                return None  # one of them is wrapped, as by LoRA, or they are not joined
            firsts = [layer.whole for layer in firsts]
        local_ids = expert_ids - settings.first_expert if settings.first_expert else expert_ids
        if (projected := settings.grouped_linear(firsts, hidden, local_ids)) is None:
            return None
        activated = settings.activation(*projected.chunk(len(inputs), -1))
        outputs = settings.grouped_linear([getattr(expert, down) for expert in self], activated, local_ids)
        if outputs is None:
            return None
        if settings.output_norm is not None:  # the zeros of another rank's expert stay zeros
            outputs = settings.output_norm(outputs.flatten(0, 1), expert_ids.flatten()).view(outputs.shape)
        return (outputs * weights[..., None]).sum(1).to(hidden.dtype)


def _run_all_experts(experts: FusedMoE, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
    """Runs every expert on every token, and masks out the experts that were not selected."""
    total, norm = torch.zeros_like(hidden), experts.settings.output_norm
    for index, expert in enumerate(experts, experts.settings.first_expert):
        is_selected = expert_ids == index
        weight, output = (weights * is_selected).sum(-1, keepdim=True), expert(hidden)
        output = output if norm is None else norm(output, torch.full_like(expert_ids[:, 0], index))
        # Multiplying by zero is not enough, because an expert may overflow on another expert's token.
        total = total + torch.where(is_selected.any(-1, keepdim=True), output * weight, 0).to(total.dtype)
    return total
