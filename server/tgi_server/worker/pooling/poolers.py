"""The poolers, which turn a stock model's output into each row's result. There is one for each task."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from tgi_server.model.pooling.checkpoint import PoolingCheckpoint
from tgi_server.model.pooling.loading import load_dense
from tgi_server.model.pooling.sentence_files import PoolingMode
from tgi_server.platforms.interface import Device


class Pooler(Protocol):
    def pool(self, output: Any, pooled: Tensor) -> Tensor:
        """Returns the rows' results. `pooled` is [rows, length], and 1 for a token that counts."""

    def unpad(self, result: NDArray[np.float32], tokens: int) -> NDArray[np.float32]:
        """Returns one row's result without what belongs to its padding."""
        return result


class EmbeddingPooler(Pooler):
    """Pools the last hidden states as sentence-transformers does, and applies its later modules."""

    def __init__(
        self, modes: Sequence[PoolingMode], layers: Sequence[Callable[[Tensor], Tensor]], dtype: torch.dtype
    ) -> None:
        self._modes = modes
        self._layers = layers
        self._dtype = dtype

    def pool(self, output: Any, pooled: Tensor) -> Tensor:
        hidden, counted = output[0].float(), pooled.float()
        embeddings = torch.cat([_pool(mode, hidden, counted) for mode in self._modes], -1)
        for layer in self._layers:
            embeddings = layer(embeddings.to(self._dtype))
        return embeddings


class ScorePooler(Pooler):
    """Takes the logit of a cross-encoder's own head."""

    def pool(self, output: Any, pooled: Tensor) -> Tensor:
        return output.logits


class SpanPooler(Pooler):
    """Takes each token's logits for the start and the end of an answer."""

    def pool(self, output: Any, pooled: Tensor) -> Tensor:
        return torch.stack([output.start_logits, output.end_logits], 1)

    def unpad(self, result: NDArray[np.float32], tokens: int) -> NDArray[np.float32]:
        return result[:, :tokens]


def make_pooler(source: PoolingCheckpoint, device: Device) -> Pooler:
    if source.task != "embed":
        return ScorePooler() if source.task == "rerank" else SpanPooler()
    layers = [
        _normalize if each is None else load_dense(source, each, device) for each in source.files.layers
    ]
    return EmbeddingPooler(source.modes, layers, getattr(torch, device.spec.activation_dtype))


def _normalize(embeddings: Tensor) -> Tensor:
    return functional.normalize(embeddings.float(), dim=-1)


def _pool(mode: PoolingMode, hidden: Tensor, counted: Tensor) -> Tensor:
    """Every mode but `max` is a weighted sum, which needs no index. The counted tokens are one run."""
    if mode == "max":
        return torch.where(counted[..., None] > 0, hidden, -torch.inf).amax(1)
    weights = counted
    if mode in ("cls", "lasttoken"):
        neighbours = functional.pad(counted, (1, 1))
        weights = counted * (1 - (neighbours[:, :-2] if mode == "cls" else neighbours[:, 2:]))
    elif mode == "weightedmean":
        weights = counted * torch.arange(1, counted.shape[1] + 1, dtype=counted.dtype, device=counted.device)
    total = weights.sum(1, keepdim=True).clamp(min=1e-9)
    return (hidden * weights[..., None]).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
