"""The features that a draft head reads: one vector for each token in the target's cache.

They lie in blocks with the ids of the target's KV blocks, so a prefix hit has them too, and a head can read a
prompt long after the target has. The head writes each feature that it predicts at the next position, where
the target later writes the true one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.step import NULL_BLOCK, Chunk
from tgi_server.layers.attention.token_layout import padded
from tgi_server.planner.memory import feature_shape
from tgi_server.planner.planner import Plan


class FeatureTap(NamedTuple):
    """How the target or its head writes features."""

    store: Tensor  # [tokens, size]. Its first block takes what padding writes
    block_size: int
    group: int | None  # the layer group whose blocks the target's features follow; None for the head
    is_normed: bool  # they are the last layer's output after the final norm
    layers: tuple[int, ...] = ()  # or else they are projected from these layers' inputs
    project: Callable[[Tensor], Tensor] | None = None

    @property
    def fields(self) -> list[str]:
        """Its fields of the `InputBatch`, each with a block for each token."""
        return ["feature_targets", "feature_sources"] if self.group is None else ["feature_targets"]

    def pack(self, chunks: Sequence[Chunk], tokens: int) -> dict[str, NDArray[np.int32]]:
        own, targets = [], []
        for chunk in chunks:
            table = chunk.feature_blocks if self.group is None else chunk.block_tables[self.group]
            own += [table[position // self.block_size] for position in range(chunk.start, chunk.end)]
            if self.group is None:
                last = table[chunk.end // self.block_size] if chunk.sampling else NULL_BLOCK
                targets += [*[NULL_BLOCK] * (len(chunk.token_ids) - 1), last]
        blocks = [targets, own] if self.group is None else [own]
        return {
            name: padded(each, tokens, NULL_BLOCK) for name, each in zip(self.fields, blocks, strict=True)
        }

    def unpack(self, fields: dict[str, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Returns the rows of the store that a step writes, and the features that a head's step reads."""

        def rows(blocks: Tensor, positions: Tensor) -> Tensor:
            return (blocks - NULL_BLOCK) * self.block_size + positions % self.block_size

        positions = fields["positions"]
        if self.group is not None:
            return rows(fields["feature_targets"], positions), None
        features = self.store.index_select(0, rows(fields["feature_sources"], positions))
        return rows(fields["feature_targets"], positions + 1), features.to(dtype)


def feature_taps(
    plan: Plan, project: Callable[[Tensor], Tensor] | None, device: torch.device
) -> tuple[FeatureTap, FeatureTap] | tuple[None, None]:
    """Allocates the store if the draft is a head, and returns the target's tap and the head's."""
    if plan.model.draft is None or (head := plan.model.draft.head) is None:
        return None, None
    shape, size = feature_shape(plan.limits, plan.model), plan.limits.block_size
    store = torch.zeros(shape, dtype=getattr(torch, plan.device.dtype), device=device)
    target = FeatureTap(store, size, plan.model.feature_group, not head.layers, head.layers, project)
    return target, FeatureTap(store, size, None, head.norms_output)
