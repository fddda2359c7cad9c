"""One linear layer's low-rank terms, in slots allocated once. A load changes values, and no shape."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

NO_SLOT = -1


class LoRASlotSizes(NamedTuple):
    slots: int
    rank: int
    inputs: int
    outputs: int


class LoRASlots(nn.Module):
    """Ordinary operators: every token meets every slot, and keeps its own."""

    down: Tensor
    up: Tensor
    ranks: Tensor

    def __init__(self, sizes: LoRASlotSizes, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        for name, width in (("down", sizes.inputs), ("up", sizes.outputs)):
            self.register_buffer(
                name, torch.zeros((sizes.slots, sizes.rank, width), dtype=dtype, device=device)
            )
        self.register_buffer("ranks", torch.zeros(sizes.slots, dtype=torch.int32, device=device))

    def fill(self, slot: Tensor, down: Tensor, up: Tensor) -> None:
        """From the host's [rank, inputs] and [rank, outputs], of any rank that fits, and also of none."""
        for buffer, rows in ((self.down, down), (self.up, up)):
            with torch.inference_mode(False):
                padded = torch.zeros((1, *buffer.shape[1:]), dtype=buffer.dtype)
                padded[0, : len(rows)] = rows
                rank = torch.tensor([len(rows)], dtype=torch.int32)
            buffer.index_copy_(0, slot, padded.to(buffer.device))
        self.ranks.index_copy_(0, slot, rank.to(self.ranks.device))

    def forward(self, base: Tensor, inputs: Tensor, token_slots: Tensor) -> Tensor:
        rows, (slots, rank, _) = inputs.flatten(0, -2), self.down.shape
        narrow = (rows @ self.down.flatten(0, 1).T).view(len(rows), slots, rank)
        is_own = token_slots[: len(rows), None] == torch.arange(slots, device=rows.device)
        # Not times zero: a slot may overflow on a token that is not its own.
        narrow = torch.where(is_own[..., None], narrow, 0).flatten(1)
        return base + (narrow @ self.up.flatten(0, 1)).view(base.shape)
