"""The adapter that is being trained, with AdamW's state."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.model.lora.peft_format import LoRAAdapter, LoRAWeights
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.training import TrainingSettings

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_ALL = "all-linear"
PEFT_DEFAULT = 8  # of the rank and of alpha


def first_lora(
    settings: TrainingSettings, seed: int, linears: Mapping[str, LinearSpec], base: str
) -> LoRAAdapter:
    """As PEFT starts one: it adds nothing until it has been trained."""
    rank, alpha = settings.lora_rank or PEFT_DEFAULT, settings.lora_alpha or PEFT_DEFAULT
    generator, layers = torch.Generator().manual_seed(seed % 2**63), {}
    for linear in _targets(settings.target_modules or _ALL, linears):
        lora_a = (2 * torch.rand(rank, linear.inputs, generator=generator) - 1) / math.sqrt(linear.inputs)
        layers[linear.name] = LoRAWeights(lora_a, torch.zeros(linear.outputs, rank), alpha / rank)
    config: dict[str, Any] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    ends = {name.rpartition(".")[2] for name in layers}
    is_by_end = all(name in layers for name in linears if name.rpartition(".")[2] in ends)
    config |= {"r": rank, "lora_alpha": alpha, "target_modules": sorted(ends if is_by_end else layers)}
    return LoRAAdapter(config | {"inference_mode": True, "bias": "none"}, layers)


def _targets(given: tuple[str, ...] | str, linears: Mapping[str, LinearSpec]) -> list[LinearSpec]:
    if given in (_ALL, (_ALL,)):
        return [linear for linear in linears.values() if linear.in_layer]
    ends = (given,) if isinstance(given, str) else given
    for end in ends:
        if not any(f".{name}".endswith(f".{end}") for name in linears):
            known = ", ".join(dict.fromkeys(re.sub(r".*\.", "", name) for name in linears))
            raise ValidationError(
                f"`target_modules` names {end!r:.60}, and the model's linear layers are {known}"
            )
    return [linear for name, linear in linears.items() if any(f".{name}".endswith(f".{end}") for end in ends)]


def learning_rate(settings: TrainingSettings, step: int, total: int) -> float:
    """For the step after `step` whole ones, as in transformers' schedules."""
    if step < settings.warmup_steps:
        return settings.learning_rate * step / settings.warmup_steps
    share = (step - settings.warmup_steps) / max(total - settings.warmup_steps, 1)
    factors = {"constant": 1.0, "linear": 1 - share, "cosine": (1 + math.cos(math.pi * share)) / 2}
    return settings.learning_rate * factors[settings.lr_schedule]


class Learner:
    """Its factors are float32, whatever the base is."""

    def __init__(self, lora: LoRAAdapter, settings: TrainingSettings, device: torch.device) -> None:
        def placed(tensor: Tensor) -> Tensor:
            return tensor.to(device, copy=True).requires_grad_()

        layers = {
            name: LoRAWeights(placed(lora_a), placed(lora_b), scale)
            for name, (lora_a, lora_b, scale) in lora.layers.items()
        }
        self.lora = LoRAAdapter(lora.config | {"lora_dropout": settings.lora_dropout}, layers)
        self._settings = settings
        self._device = device
        self._parameters = [tensor for factors in layers.values() for tensor in factors[:2]]
        self.moments = torch.zeros((2, sum(each.numel() for each in self._parameters)), device=device)

    def add_term(self, name: str, base: Tensor, inputs: Tensor) -> Tensor:
        if (factors := self.lora.layers.get(name)) is None:
            return base
        kept = functional.dropout(inputs.float(), self._settings.lora_dropout, torch.is_grad_enabled())
        return base + (
            functional.linear(functional.linear(kept, factors.lora_a), factors.lora_b) * factors.scale
        ).to(base.dtype)

    @torch.no_grad()
    def update(self, rate: float, step: int) -> None:
        """`step` counts from 1. What changes with it is a tensor, since a card compiles for each number."""
        settings, (first, second), (mean, square) = self._settings, _BETAS, self.moments
        changing = [rate / (1 - first**step), math.sqrt(1 - second**step), 1 - rate * settings.weight_decay]
        size, correction, decay = torch.tensor(changing).to(self._device)
        gradient = torch.cat(
            [(each * 0 if each.grad is None else each.grad).flatten() for each in self._parameters]
        )
        if settings.max_grad_norm is not None:
            gradient *= (settings.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)
        mean.lerp_(gradient, 1 - first)
        square.mul_(second).addcmul_(gradient, gradient, value=1 - second)
        changes = (size * mean / (square.sqrt() / correction + _EPSILON)).split(
            [each.numel() for each in self._parameters]
        )
        for parameter, change in zip(self._parameters, changes, strict=True):
            parameter.mul_(decay).sub_(change.view(parameter.shape))
            parameter.grad = None
