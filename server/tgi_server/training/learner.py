"""The LoRA adapter that is being trained: its initial weights, its forward pass, and its AdamW update."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.collectives import all_reduce
from tgi_server.model.lora.peft_format import LoRAAdapter, LoRAWeights
from tgi_server.model.partition import ModelPartition
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.training import TrainingSettings

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_ALL_LINEAR = "all-linear"
PEFT_DEFAULT = 8  # of the rank and of alpha


def first_lora(
    settings: TrainingSettings, seed: int, linears: Mapping[str, LinearSpec], model_id: str
) -> LoRAAdapter:
    """Returns a new adapter, initialized as PEFT does it: A is random, and B is zero."""
    rank, alpha = settings.lora_rank or PEFT_DEFAULT, settings.lora_alpha or PEFT_DEFAULT
    generator, layers = torch.Generator().manual_seed(seed % 2**63), {}
    for linear in _target_layers(settings.target_modules or _ALL_LINEAR, linears):
        lora_a = (2 * torch.rand(rank, linear.inputs, generator=generator) - 1) / math.sqrt(linear.inputs)
        layers[linear.name] = LoRAWeights(lora_a, torch.zeros(linear.outputs, rank), alpha / rank)
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM"}
    config |= {"base_model_name_or_path": model_id, "r": rank, "lora_alpha": alpha}
    suffixes = {name.rpartition(".")[2] for name in layers}
    suffixes_suffice = all(name in layers for name in linears if name.rpartition(".")[2] in suffixes)
    config["target_modules"] = sorted(suffixes if suffixes_suffice else layers)
    return LoRAAdapter(config | {"inference_mode": True, "bias": "none"}, layers)


def _target_layers(targets: tuple[str, ...] | str, linears: Mapping[str, LinearSpec]) -> list[LinearSpec]:
    if targets in (_ALL_LINEAR, (_ALL_LINEAR,)):
        return [linear for linear in linears.values() if linear.in_layer]
    targets = (targets,) if isinstance(targets, str) else targets
    for target in targets:
        if not any(f".{name}".endswith(f".{target}") for name in linears):
            known = ", ".join(dict.fromkeys(re.sub(r".*\.", "", name) for name in linears))
            raise ValidationError(
                f"`target_modules` names {target!r:.60}, and the model's linear layers are {known}"
            )
    suffixes = tuple(f".{target}" for target in targets)
    return [linear for name, linear in linears.items() if f".{name}".endswith(suffixes)]


def learning_rate(settings: TrainingSettings, step: int, total: int) -> float:
    """Returns the rate for the step that follows `step` finished ones, as transformers' schedules do."""
    if step < settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    fraction = (step - settings.warmup_steps) / max(total - settings.warmup_steps, 1)
    factors = {"constant": 1.0, "linear": 1 - fraction, "cosine": (1 + math.cos(math.pi * fraction)) / 2}
    return settings.learning_rate * factors[settings.lr_schedule]


class TrainableAdapter:
    """An adapter's weights and AdamW's moments, all in float32 whatever the base model's type is.

    Each tensor-parallel rank holds all of them, and computes with the slice that matches its base weights.
    The ranks' gradients are summed before each update, so their copies stay equal.
    """

    def __init__(
        self,
        layers: Mapping[str, tuple[int, float]],
        linears: Mapping[str, LinearSpec],
        settings: TrainingSettings,
        partition: ModelPartition,
        tensor_size: int,
        device: torch.device,
    ) -> None:
        """Allocates zeros. `layers` gives the LoRA rank and scale of each linear layer to train."""

        def zeros(*size: int) -> Tensor:
            return torch.zeros(size, device=device).requires_grad_()

        self._layers = {
            name: LoRAWeights(zeros(rank, linears[name].inputs), zeros(linears[name].outputs, rank), scale)
            for name, (rank, scale) in layers.items()
        }
        self._settings = settings
        self._partition = partition
        self._tensor_size = tensor_size
        self._device = device
        self._parameters = [tensor for weights in self._layers.values() for tensor in weights[:2]]
        self._moments = torch.zeros((2, sum(each.numel() for each in self._parameters)), device=device)

    @torch.no_grad()
    def load(self, layers: Mapping[str, LoRAWeights], moments: Tensor | None) -> None:
        for name, weights in self._layers.items():
            weights.lora_a.copy_(layers[name].lora_a)
            weights.lora_b.copy_(layers[name].lora_b)
        if moments is not None:
            self._moments.copy_(moments)

    @torch.no_grad()
    def broadcast(self) -> None:
        """Gives every rank what one of them has loaded, by adding it to the others' zeros."""
        for tensor in (*self._parameters, self._moments):
            self._sum_over_ranks(tensor)

    def copy_to_host(self) -> tuple[dict[str, LoRAWeights], Tensor]:
        """Returns the weights and the moments, as `load` takes them."""

        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().to("cpu", copy=True)

        layers = {name: LoRAWeights(copy(a), copy(b), scale) for name, (a, b, scale) in self._layers.items()}
        return layers, copy(self._moments)

    def apply(self, name: str, base: Tensor, inputs: Tensor) -> Tensor:
        """Adds the adapter's term to the output of this rank's part of a linear layer."""
        if (weights := self._layers.get(name)) is None:
            return base
        (lora_a, lora_b, scale), inputs = weights, inputs.float()
        tensor_slice = self._partition.tensor_slice(f"{name}.weight")
        input_slice = tensor_slice if tensor_slice and tensor_slice.axis == 1 else None
        if self._settings.lora_dropout and torch.is_grad_enabled():
            # Each rank draws the mask of the whole input, so the number of ranks does not change the result.
            ones = inputs.new_ones((*inputs.shape[:-1], lora_a.shape[1]))
            mask = functional.dropout(ones, self._settings.lora_dropout)
            inputs = inputs * (input_slice.take(mask, -1) if input_slice else mask)
        if input_slice:
            lora_a = input_slice.take(lora_a, 1)
        elif tensor_slice:
            lora_b = tensor_slice.take(lora_b, 0)
        return base + (functional.linear(functional.linear(inputs, lora_a), lora_b) * scale).to(base.dtype)

    @torch.no_grad()
    def optimizer_step(self, rate: float, step: int) -> None:
        """Applies and clears the gradients. `step` counts from 1."""
        settings, (beta1, beta2), (exp_avg, exp_avg_sq) = self._settings, _BETAS, self._moments
        # What changes with the step is a tensor, since a card would compile again for each new number.
        scalars = [rate / (1 - beta1**step), math.sqrt(1 - beta2**step), 1 - rate * settings.weight_decay]
        step_size, bias_correction, decay = torch.tensor(scalars).to(self._device)
        gradient = torch.cat(
            [(each * 0 if each.grad is None else each.grad).flatten() for each in self._parameters]
        )
        self._sum_over_ranks(gradient)
        if settings.max_grad_norm is not None:
            gradient *= (settings.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        exp_avg.lerp_(gradient, 1 - beta1)
        exp_avg_sq.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
        changes = step_size * exp_avg / (exp_avg_sq.sqrt() / bias_correction + _EPSILON)
        sizes = [each.numel() for each in self._parameters]
        for parameter, change in zip(self._parameters, changes.split(sizes), strict=True):
            parameter.mul_(decay).sub_(change.view(parameter.shape))
            parameter.grad = None

    def _sum_over_ranks(self, tensor: Tensor) -> None:
        if self._tensor_size > 1:
            # It goes in parts, since an all-reduce may hold every rank's copy of its input at once.
            for part in tensor.view(-1).chunk(self._tensor_size):
                part.copy_(all_reduce(part))
