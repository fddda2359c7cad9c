"""The modules at which a stage's shards meet."""

from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.layers.collectives import all_gather, all_reduce
from tgi_server.planner.limits import ceil_div


class Summed(nn.Module):
    def __init__(self, term: nn.Module) -> None:
        super().__init__()
        self.term = term

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return all_reduce(self.term(*args, **kwargs))


class SharedTable(nn.Module):
    """An embedding of which each shard has some rows."""

    first: Tensor
    owned: Tensor

    def __init__(self, table: Any, size: int, shard: int, shards: int) -> None:
        super().__init__()
        self.table, table.padding_idx = table, None
        span = vocabulary_span(size, shard, shards)
        self._rows = len(span)
        # Tensors and not numbers, so that all shards compile to the same code.
        for name, value in (("first", span.start), ("owned", shard * len(span))):
            self.register_buffer(name, torch.zeros(1, dtype=torch.long, device=table.weight.device) + value)

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, token_ids: Tensor) -> Tensor:
        places = token_ids - self.first
        is_own = (token_ids >= self.owned) & (places < self._rows)
        return all_reduce(torch.where(is_own[..., None], self.table(places.clamp(0, self._rows - 1)), 0))


class SharedHead(nn.Module):
    def __init__(self, head: nn.Module, size: int, shards: int) -> None:
        super().__init__()
        self.head, self._shards = head, shards
        length = len(vocabulary_span(size, 0, shards))
        self._before_last, self._overlap = (shards - 1) * length, shards * length - size

    def forward(self, hidden: Tensor) -> Tensor:
        logits, edge = all_gather(self.head(hidden), self._shards), self._before_last
        return (
            torch.cat([logits[..., :edge], logits[..., edge + self._overlap :]], -1)
            if self._overlap
            else logits
        )


def vocabulary_span(size: int, shard: int, shards: int) -> range:
    """All are of one length, so the last may overlap the one before."""
    length = ceil_div(size, shards)
    return range(start := min(shard * length, size - length), start + length)
