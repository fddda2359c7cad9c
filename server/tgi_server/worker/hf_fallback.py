"""A step of the fallback runner.

Keys and values stay in the block pool. Each step copies its rows out, padded on the left to one width, so
a request that joins is aligned with the others, and the prefix cache and preemption work as ever.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tgi_server.engine.step import Step
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.model.hf_fallback import call_model
from tgi_server.model.partition import ModelPartition
from tgi_server.model.parts import ModelParts
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.buckets import Bucket, BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.planner import Plan
from tgi_server.platforms.interface import Device
from tgi_server.worker.forward import ModelStep
from tgi_server.worker.model_runner import ModelRunner


class FallbackParts(ModelParts):
    """The model keeps its layers. Without its head, its logits are the hidden states."""

    def __init__(self, model: Any, structure: ModelStructure) -> None:
        self.model, self.layers, self.runner = model, [], structure.spec.runner
        self._head = model.get_submodule(structure.head_name)
        model.set_submodule(structure.head_name, nn.Identity())

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[0]


class FallbackPartition(ModelPartition):
    def take_apart(self, model: Any, structure: ModelStructure) -> FallbackParts:
        return FallbackParts(model, structure)


class _DenseRows(FlatAttention):
    """The flat form's cache, with another description."""

    def __init__(self, limits: Limits, dtype: torch.dtype) -> None:
        super().__init__(limits, dtype)
        self._limits = limits
        self.blank_slot = limits.pool_blocks * limits.block_size  # padding reads it, and writes to the next

    def sizes(self, shape: Bucket) -> tuple[int, int]:
        """The rows, and the width of their past."""
        rows = shape.tokens if shape.kind == "decode" else 1
        return rows, self._limits.row_width(shape.blocks) - shape.tokens // rows

    def describe(self, step: Step, layout: TokenLayout) -> NDArray[np.int32]:
        """The slot of each new token, and then those of each row's past."""
        rows, past = self.sizes(step.bucket)

        def slots(owners: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
            indices, places = np.divmod(positions, self._block_size)
            return layout.tables[layout.table_starts[owners] + indices] * self._block_size + places

        written = np.full(step.bucket.tokens, self.blank_slot + 1, np.int32)
        written[: len(layout.owners)] = slots(layout.owners, layout.positions)
        read = np.full((rows, past), self.blank_slot, np.int32)
        positions = layout.starts[:, None] + np.arange(-past, 0)
        owners, columns = np.nonzero(positions >= 0)
        read[owners, columns] = slots(owners, positions[owners, columns])
        return np.concatenate([written, read.ravel()])


class _DenseStep(ModelStep):
    _parts: FallbackParts
    _attention: _DenseRows

    def _run_all(self, kind: BucketKind, tokens: int, blocks: int, description: Tensor) -> Tensor:
        rows, width = self._attention.sizes(Bucket(kind, tokens, blocks))
        token_ids, positions, slots = self._read(tokens, description)
        written, read = slots[:tokens].long(), slots[tokens:]
        caches, dtype = self._state.caches, self._state.hidden.dtype

        def gather(stored: Tensor) -> Tensor:
            return stored.index_select(0, read).to(dtype).unflatten(0, (rows, width)).transpose(1, 2)

        token_ids, positions = (each.long().view(rows, -1) for each in (token_ids, positions))
        mask, past = torch.ones_like(token_ids), None
        if width:
            mask = torch.cat([(read != self._attention.blank_slot).long().view(rows, width), mask], 1)
            past = [(gather(cache.keys), gather(cache.values)) for cache in caches]
        hidden, pairs = call_model(self._parts.model, self._parts.runner, token_ids, positions, mask, past)
        for cache, pair in zip(caches, pairs, strict=True):
            for stored, new in zip(cache, pair, strict=True):
                stored.index_copy_(0, written, new.transpose(1, 2).flatten(0, 1).to(stored.dtype))
        return self._end(hidden.to(dtype).reshape(1, tokens, -1), description)


class FallbackRunner(ModelRunner):
    _step_type = _DenseStep

    def _make_attention(self, plan: Plan, device: Device) -> _DenseRows:
        return _DenseRows(plan.limits, getattr(torch, plan.device.activation_dtype))
