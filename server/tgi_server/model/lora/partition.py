"""Puts slots beside a loaded model's linear layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.layers.lora import NO_SLOT, LoRASlots, LoRASlotSizes
from tgi_server.model.partition import Cut, ModelPartition
from tgi_server.model.parts import ModelParts
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.planner import Plan
from tgi_server.platforms.interface import Device

# (layer, its base output, its input) -> output
Override = Callable[["LoRALinear", Tensor, Tensor], Tensor]


class LoRAMapping:
    """What all the layers share."""

    def __init__(self, tokens: int, device: Device) -> None:
        # By token of the step. A fixed buffer, updated in place.
        self.token_slots = torch.zeros(tokens, dtype=torch.int32, device=device.torch_device) + NO_SLOT
        self.row_inputs = torch.zeros(0)  # the state's, which say whose tokens the head's rows are
        self.override: Override | None = None  # only while training runs


class LoRALinear(nn.Module):
    def __init__(
        self, name: str, base: nn.Module, slots: LoRASlots, routing: LoRAMapping, is_head: bool
    ) -> None:
        super().__init__()
        self.name, self.base, self.slots = name, base, slots
        self._routing = routing
        self._is_head = is_head

    def forward(self, inputs: Tensor) -> Tensor:
        if (override := self._routing.override) is not None:
            return override(self, self.base(inputs), inputs)
        return self.add_served(self.base(inputs), inputs)

    def add_served(self, base: Tensor, inputs: Tensor) -> Tensor:
        token_slots = self._routing.token_slots
        if self._is_head:
            token_slots = token_slots.index_select(0, self._routing.row_inputs[:, 0].long())
        return self.slots(base, inputs, token_slots)


class LoRAPartition(ModelPartition):
    """Slots go in before the shards are joined, so that a shard's term of an adapter is in its sum."""

    def __init__(self, share: ModelPartition, plan: Plan, device: Device) -> None:
        self.routing = LoRAMapping(plan.buckets.max_tokens, device)
        self.layers: dict[str, LoRALinear] = {}
        self._share = share
        self._plan = plan
        self._device = device

    def holds(self, name: str) -> bool:
        return self._share.holds(name)

    def cut(self, name: str) -> Cut | None:
        return self._share.cut(name)

    def strip(self, model: Any) -> None:
        self._share.strip(model)

    def take_apart(self, model: Any, structure: ModelStructure) -> ModelParts:
        wanted = self._plan.model.adapters
        for linear in self._plan.model.adapted_linears:
            name, sizes = linear.name, LoRASlotSizes(wanted.slots, wanted.rank, linear.inputs, linear.outputs)
            slots, is_head = self._device.make_lora_slots(sizes), name == structure.head_name
            self.layers[name] = LoRALinear(name, model.get_submodule(name), slots, self.routing, is_head)
            model.set_submodule(name, self.layers[name])
        return self._share.take_apart(model, structure)
