"""LoRA through our kernel, in which a token costs only its own adapter's rank."""

from torch import Tensor

from tgi_server.layers.lora import LoRASlots
from tgi_server.platforms.cpu import operators


class NativeLoRASlots(LoRASlots):
    def forward(self, base: Tensor, inputs: Tensor, token_slots: Tensor) -> Tensor:
        return operators.lora(base, inputs, self.lora_a, self.lora_b, self.ranks, token_slots)
