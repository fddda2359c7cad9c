"""A rank's side of serving LoRA adapters: it puts LoRA layers in the model, and fills their slots."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from tgi_server.layers.lora import LoRALinear, LoRAMapping, LoRASlots
from tgi_server.model.lora.peft_format import LoRAWeights
from tgi_server.model.partition import ModelPartition
from tgi_server.platforms.interface import Device


def add_lora_layers(
    model: Any, slots: Mapping[str, LoRASlots], mapping: LoRAMapping, lm_head_name: str
) -> None:
    """Replaces the named linear layers with LoRA layers.

    It comes before the tensor-parallel reductions are added, so that they sum the adapters' terms too.
    """
    for name, layer_slots in slots.items():
        layer = LoRALinear(name, model.get_submodule(name), layer_slots, mapping, name == lm_head_name)
        model.set_submodule(name, layer)


def load_slot(
    slot: int,
    factors: Mapping[str, LoRAWeights],
    slots: Mapping[str, LoRASlots],
    partition: ModelPartition,
    device: Device,
) -> None:
    """Copies this rank's part of an adapter into a slot.

    Every layer is written at its full size, with zeros where the adapter has nothing. So nothing remains
    of the previous adapter, and nothing new compiles.
    """
    for name, layer in slots.items():
        lora_a, lora_b = (torch.zeros(0, each.shape[-1]) for each in (layer.lora_a, layer.lora_b))
        if name in factors:
            lora_a, lora_b = _rank_part(name, factors[name], partition)
        for buffer, rows in ((layer.lora_a, lora_a), (layer.lora_b, lora_b)):
            padded = torch.zeros((1, *buffer.shape[1:]), dtype=buffer.dtype)
            padded[0, : len(rows)] = rows
            device.write_row(buffer, slot, padded)
        device.write_row(layer.ranks, slot, torch.tensor([len(lora_a)], dtype=torch.int32))
        device.synchronize()


def _rank_part(name: str, factors: LoRAWeights, partition: ModelPartition) -> tuple[Tensor, Tensor]:
    """Returns A as [rank, inputs] and the scaled B as [rank, outputs], sliced as the base weight is."""
    by_axis = [factors.lora_b.T * factors.scale, factors.lora_a]
    if (tensor_slice := partition.tensor_slice(f"{name}.weight")) is not None:
        by_axis[tensor_slice.axis] = tensor_slice.take(by_axis[tensor_slice.axis], 1)
    return by_axis[1], by_axis[0]
