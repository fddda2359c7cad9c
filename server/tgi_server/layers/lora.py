"""LoRA layers. The adapters' weights lie in slots that are allocated once, so loading changes no shape."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn


class LoRASlotSizes(NamedTuple):
    slots: int
    rank: int
    inputs: int
    outputs: int


class LoRASlots(nn.Module):
    """One linear layer's adapters. Every token is multiplied with every slot, and keeps only its own."""

    lora_a: Tensor  # [slots, rank, inputs]
    lora_b: Tensor  # [slots, rank, outputs], with the adapter's scale folded in
    ranks: Tensor  # [slots]

    def __init__(self, sizes: LoRASlotSizes, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        for name, width in (("lora_a", sizes.inputs), ("lora_b", sizes.outputs)):
            weights = torch.zeros((sizes.slots, sizes.rank, width), dtype=dtype, device=device)
            self.register_buffer(name, weights)
        self.register_buffer("ranks", torch.zeros(sizes.slots, dtype=torch.int32, device=device))

    def forward(self, base: Tensor, inputs: Tensor, token_slots: Tensor) -> Tensor:
        rows, (slots, rank, _) = inputs.flatten(0, -2), self.lora_a.shape
        shrunk = (rows @ self.lora_a.flatten(0, 1).T).view(len(rows), slots, rank)
        is_own = token_slots[: len(rows), None] == torch.arange(slots, device=rows.device)
        # Multiplying by zero would not do, since a slot may overflow on a token that is not its own.
        shrunk = torch.where(is_own[..., None], shrunk, 0).flatten(1)
        return base + (shrunk @ self.lora_b.flatten(0, 1)).view(base.shape)


class LoRAMapping:
    """Tells all the LoRA layers of a model which slot each token uses."""

    def __init__(self, token_slots: Tensor, head_slots: Tensor) -> None:
        """Both tensors belong to the worker's `State`, and are updated in place before they are read."""
        self.token_slots = token_slots
        self.head_slots = head_slots  # for each row of the head
        # While a training pass runs, this computes (layer, base output, input) -> output instead.
        self.override: Callable[[LoRALinear, Tensor, Tensor], Tensor] | None = None


class LoRALinear(nn.Module):
    """Replaces a linear layer, and adds each token's adapter to that layer's output."""

    def __init__(
        self, name: str, base: nn.Module, slots: LoRASlots, mapping: LoRAMapping, is_head: bool
    ) -> None:
        super().__init__()
        self.name, self.base, self.slots = name, base, slots
        self._mapping = mapping
        self._is_head = is_head

    def forward(self, inputs: Tensor) -> Tensor:
        if (override := self._mapping.override) is not None:
            return override(self, self.base(inputs), inputs)
        return self.add_served(self.base(inputs), inputs)

    def add_served(self, base: Tensor, inputs: Tensor) -> Tensor:
        mapping = self._mapping
        return self.slots(base, inputs, mapping.head_slots if self._is_head else mapping.token_slots)
