"""The features that a draft head reads: one vector for each token in the target's cache.

They lie in blocks with the ids of the target's KV blocks, so a prefix hit has them too, and a head can read a
prompt long after the target has. The feature that the head predicts for a request goes to a row for its slot.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.step import NULL_BLOCK, Chunk
from tgi_server.layers.attention.token_layout import padded
from tgi_server.planner.memory import feature_blocks
from tgi_server.planner.planner import Plan


class FeatureLayout(NamedTuple):
    """Where the target or its head writes features, which vLLM calls (auxiliary) hidden states."""

    store: Tensor  # [tokens, size]. A negative block id is a row, counted from its end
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
        own: list[int] = []
        predicted: list[int] = []
        for chunk in chunks:
            table = chunk.feature_blocks if self.group is None else chunk.block_tables[self.group]
            slot_row, positions = NULL_BLOCK - 1 - chunk.slot, range(chunk.start, chunk.end)
            own += [table[position // self.block_size] if table else slot_row for position in positions]
            predicted += [*[NULL_BLOCK] * (len(positions) - 1), slot_row]
        blocks = zip(self.fields, [predicted, own] if self.group is None else [own], strict=True)
        return {name: padded(each, tokens, NULL_BLOCK) for name, each in blocks}

    def unpack(self, fields: dict[str, Tensor], dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
        """Returns the rows of the store that a step writes, and the features that a head's step reads."""
        offsets = fields["positions"] % self.block_size
        targets, *sources = [
            torch.where(
                fields[name] < 0, fields[name] + len(self.store), fields[name] * self.block_size + offsets
            )
            for name in self.fields
        ]
        return targets, self.store.index_select(0, sources[0]).to(dtype) if sources else None


def feature_layouts(
    plan: Plan, project: Callable[[Tensor], Tensor] | None, device: torch.device
) -> tuple[FeatureLayout, FeatureLayout] | tuple[None, None]:
    """Allocates the store if the draft is a head, and returns the target's layout and the head's."""
    if plan.model.draft is None or (head := plan.model.draft.head) is None:
        return None, None
    size = plan.limits.block_size
    shape = feature_blocks(plan.limits, plan.model) * size, plan.model.draft.model.hidden_size
    store = torch.zeros(shape, dtype=getattr(torch, plan.device.dtype), device=device)
    target = FeatureLayout(store, size, plan.model.feature_group, not head.layers, head.layers, project)
    return target, FeatureLayout(store, size, None, head.norms_output)
