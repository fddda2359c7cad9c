"""The seam between the stock model's attention interface and a paged cache."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from tgi_server.engine.step import Step
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.specs import KVCacheSpec

IMPLEMENTATION = "tgi_hpu"

# (query, key, value, scale) -> output. Tensors are [tokens, heads, head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, float], Tensor]


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor


class CacheCodec:
    """How keys and values are stored. The default is a plain cast."""

    extra_columns = 0  # after each head's values

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def narrow(self, tensor: Tensor, stored_dtype: torch.dtype) -> Tensor:
        """The part of encoding that can overflow, and so must come before the search for NaN."""
        return tensor.to(stored_dtype)

    def encode(self, tensor: Tensor) -> Tensor:
        """The rest, of a tensor that is finite."""
        return tensor

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return stored.to(dtype)


class AttentionBackend(Protocol):
    """One layout of the cache, with the attention that reads it. Block `pool_blocks` is for padding."""

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache: ...

    def describe(self, step: Step, layout: TokenLayout) -> NDArray[np.int32]:
        """On the host: where each token's context lies. The length depends on the step's shape alone."""

    def prepare(
        self,
        kind: BucketKind,
        tokens: int,
        blocks: int,
        description: Tensor,
        positions: Tensor,
        group: KVCacheSpec,
    ) -> Any:
        """On the device, once a step for each group: the tensors that its layers share."""

    def attend(
        self, cache: LayerCache, prepared: Any, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Tensor:
        """Stores the new keys and values, and attends. A token's NaN may reach no other request."""


class _Binding(threading.local):
    """Set only within one call of a layer. Some families' layers would drop a keyword that carried it."""

    attend: Attend | None = None
    inspect: Callable[[torch.nn.Module, dict[str, Any]], None] | None = None


BOUND = _Binding()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """A step is one row of packed tokens."""
    assert BOUND.attend is not None
    if BOUND.inspect is not None:
        BOUND.inspect(module, options)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if (width := value.shape[-1]) >= key.shape[-1]:
        return BOUND.attend(query, key, value, scale).unsqueeze(0), None
    # A cache's keys and values are of one width. What fills the values up is cut off again.
    filled = torch.cat([value, key[..., width:]], -1)
    return BOUND.attend(query, key, filled, scale)[None, ..., :width], None


AttentionInterface.register(IMPLEMENTATION, _attention)
