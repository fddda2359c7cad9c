"""The interface of attention backends, and the function through which stock layers reach them."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface

from tgi_server.layers.attention.latent import UpProjection
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.specs import KVCacheSpec

IMPLEMENTATION = "tgi_hpu"


class LayerWeights(NamedTuple):
    """The weights of a layer that act inside its attention."""

    sinks: Tensor | None = None  # [heads]: a score that takes a share of the softmax, and has no value
    alibi_slopes: Tensor | None = None  # [heads], in float32
    up_projection: UpProjection | None = None  # with it, the key is the vector that latent attention caches


NO_WEIGHTS = LayerWeights()
# (query, key, value, scale, weights) -> output. Tensors are [tokens, heads, head_dim].
Attend = Callable[[Tensor, Tensor, Tensor, float, LayerWeights], Tensor]
# One layer group's part of an `InputBatch`: integer tensors by the names in `metadata_sizes`.
AttentionMetadata = Mapping[str, Tensor]


class LayerCache(NamedTuple):
    keys: Tensor
    values: Tensor | None = None  # latent attention has none
    scales: Tensor | None = None  # of an 8-bit cache: for each row of the others, a column for each of them

    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]


class CacheLayout(Protocol):
    """One layout of the paged KV cache in memory. The block after the pool's last one is for padding."""

    def allocate(self, group: KVCacheSpec, dtype: torch.dtype, device: torch.device) -> LayerCache: ...

    def metadata_sizes(self, bucket: Bucket, group: KVCacheSpec) -> dict[str, int]:
        """Returns the name and the length of each field of a layer group's metadata. None may be empty."""

    def build_metadata(
        self, bucket: Bucket, group: KVCacheSpec, layout: TokenLayout, block_table: NDArray[np.int32]
    ) -> dict[str, NDArray[np.int32]]:
        """Fills those fields on the host, from the places of the group's flattened block table."""


class AttentionBackend(CacheLayout, Protocol):
    """A cache layout, with the attention that reads it."""

    def up_projection(self, key_weight: Tensor, value_weight: Tensor) -> UpProjection:
        """Copies latent attention's weights, each [heads, outputs, rank], into this backend's layout."""

    def prepare(
        self, bucket: Bucket, group: KVCacheSpec, metadata: AttentionMetadata, positions: Tensor
    ) -> Any:
        """Computes on the device, once in each step, the tensors that a group's layers share."""

    def attend(
        self,
        cache: LayerCache,
        prepared: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        weights: LayerWeights = NO_WEIGHTS,
    ) -> Tensor:
        """Stores the new keys and values, and attends. A token's NaN may reach no other request."""


class _Binding(threading.local):
    """The attention of the layer call in progress. Some families' layers would drop it as a keyword."""

    attend: Attend | None = None
    inspect: Callable[[torch.nn.Module, Tensor, Tensor, dict[str, Any]], None] | None = None


BOUND = _Binding()


def _attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    scaling: float | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. Its batch is one row of packed tokens."""
    assert BOUND.attend is not None
    if BOUND.inspect is not None:
        BOUND.inspect(module, key, value, options)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    projection = getattr(module, "up_projection", None)
    weights = LayerWeights(s_aux, alibi_slopes, projection if isinstance(projection, UpProjection) else None)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    if weights.up_projection is not None:
        output = BOUND.attend(query, key, value, scale, weights)
        return output[None, ..., : weights.up_projection.value_dim], None
    if (width := value.shape[-1]) >= key.shape[-1]:
        return BOUND.attend(query, key, value, scale, weights).unsqueeze(0), None
    # The cache stores keys and values at one width, so narrower values are padded and then cut back.
    filled = torch.cat([value, key[..., width:]], -1)
    return BOUND.attend(query, key, filled, scale, weights)[None, ..., :width], None


AttentionInterface.register(IMPLEMENTATION, _attention)
