"""Paged attention through our kernel, which reads blocks where they lie and skips padding."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.step import Step
from tgi_server.layers.attention.backend import LayerCache
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import KVCacheSpec
from tgi_server.platforms.cpu import operators, pages
from tgi_server.platforms.cpu.native import PANEL

_PADDING = -1


class _Prepared(NamedTuple):
    tables: Tensor
    table_starts: Tensor
    positions: Tensor
    window: int  # 0 for none, like the next
    softcap: float


def supports(group: KVCacheSpec) -> bool:
    return group.head_dim % PANEL == 0


def live_tokens(prepared: _Prepared) -> int:
    return int(np.count_nonzero(prepared.table_starts.numpy() != _PADDING))


class NativeAttention:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache:
        # Within a block, the kernel lays keys out in an order of its own.
        size = (self._limits.pool_blocks + 1, group.kv_heads, self._limits.block_size, group.head_dim)
        return LayerCache(pages.zeros(size, dtype), pages.zeros(size, dtype))

    def describe(self, step: Step, layout: TokenLayout) -> NDArray[np.int32]:
        """Per token, where its request's block ids start; then the block ids."""
        tokens = step.bucket.tokens
        # Besides the context, a chunk lists at most one new block for each of its tokens.
        description = np.full(2 * tokens + step.bucket.blocks, _PADDING, np.int32)
        description[: len(layout.owners)] = layout.table_starts[layout.owners]
        description[tokens : tokens + len(layout.tables)] = layout.tables
        return description

    def prepare(
        self,
        kind: BucketKind,
        tokens: int,
        blocks: int,
        description: Tensor,
        positions: Tensor,
        group: KVCacheSpec,
    ) -> _Prepared:
        # Copies, since the compiler would tie a graph to the offsets of views.
        tables, table_starts = description[tokens:].clone(), description[:tokens].clone()
        return _Prepared(tables, table_starts, positions.clone(), group.window or 0, group.softcap or 0.0)

    def attend(
        self, cache: LayerCache, prepared: _Prepared, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        tables, table_starts, positions, window, softcap = prepared
        return operators.attention(
            query, key, value, *cache, tables, table_starts, positions, scale, window, softcap
        )
