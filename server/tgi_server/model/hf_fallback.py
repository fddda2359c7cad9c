"""The fallback runner's call of a whole model, with a KV cache in the form that its classes take."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import DynamicCache

from tgi_server.planner.specs import RunnerKind

Pair = tuple[Tensor, Tensor]  # a layer's keys and values, each [rows, kv_heads, tokens, head_dim]


def call_model(
    model: Any,
    runner: RunnerKind,
    token_ids: Tensor,
    positions: Tensor | None,
    mask: Tensor,
    past: Sequence[Pair] | None,
    embeddings: Tensor | None = None,
) -> tuple[Tensor, list[Pair]]:
    """Returns the logits, and the new tokens' keys and values. `mask` covers the past and the new tokens."""
    tokens = {"input_ids": token_ids} if embeddings is None else {"inputs_embeds": embeddings}
    inputs = {**tokens, "attention_mask": mask, "use_cache": True, "return_dict": True}
    if positions is not None and "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = positions
    if runner == "optimum-habana":
        return _call_with_shared_position(model, inputs, past, token_ids.shape[1])
    cache = _RecordingCache()
    for layer, pair in enumerate(past or ()):
        cache.update(*pair, layer)
    cache.latest.clear()
    output = model(**inputs, **cache_argument(model, cache))
    return output.logits, [cache.latest[layer] for layer in sorted(cache.latest)]


def cache_argument(model: Any, cache: DynamicCache) -> dict[str, DynamicCache]:
    """Returns the cache under the name that this release of transformers gives the argument."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


class _RecordingCache(DynamicCache):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.latest: dict[int, Pair] = {}

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> Any:
        self.latest[layer] = keys, values
        return super().update(keys, values, layer, *args, **kwargs)


def _call_with_shared_position(
    model: Any, inputs: dict[str, Any], past: Sequence[Pair] | None, count: int
) -> tuple[Tensor, list[Pair]]:
    """Calls an optimum-habana model, which writes every row's token at one position: here, the last."""
    mask = inputs["attention_mask"]
    with_room = (
        tuple([functional.pad(each, (0, 0, 0, 1)) for each in pair] for pair in past) if past else None
    )
    token_idx = torch.full((1,), mask.shape[1], device=mask.device)
    output = model(**inputs, past_key_values=with_room, token_idx=token_idx)
    pairs = [(keys[:, :, -count:], values[:, :, -count:]) for keys, values in output.past_key_values]
    return output.logits, pairs
