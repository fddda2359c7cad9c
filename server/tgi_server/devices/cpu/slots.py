"""Adapters through our kernel, where a token costs only its own adapter's rank."""

from torch import Tensor

from tgi_server.adapters.slots import Slots
from tgi_server.devices.cpu import operators


class NativeSlots(Slots):
    def forward(self, base: Tensor, inputs: Tensor, token_slots: Tensor) -> Tensor:
        return operators.lora(base, inputs, self.down, self.up, self.ranks, token_slots)
