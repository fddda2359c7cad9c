"""Runs calibration prompts through a model, one at a time, with no KV cache and no graph."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tgi_server.layers.attention.backend import LayerWeights
from tgi_server.layers.attention.dense import additive_mask, matmul_attention, with_score_changes
from tgi_server.model.parts import ModelParts, call_layer
from tgi_server.planner.specs import KVCacheSpec
from tgi_server.platforms.interface import Device

_MIN_LENGTH = 128


@torch.no_grad()
def run_prompt(
    parts: ModelParts, groups: tuple[KVCacheSpec, ...], device: Device, token_ids: Sequence[int]
) -> None:
    """Runs one prompt, padded to a power of two because each length is compiled.

    The padding repeats the first token, with its position and its mask, so it adds no value to the statistics
    that the prompt does not have.
    """
    length = max(_MIN_LENGTH, 1 << (len(token_ids) - 1).bit_length())
    positions = np.arange(length)
    positions[len(token_ids) :] = 0
    hidden, calls = parts.embed(device.upload(np.array(token_ids)[positions]), device.upload(positions))

    attends = {}
    for group in groups:
        queries, keys = device.upload(positions), device.upload(np.arange(length))
        mask = additive_mask(group, group.hides(keys, queries[:, None]), queries, keys, hidden.dtype)
        attend = partial(_attend, mask, group)
        attends.update(dict.fromkeys(group.layers, attend))
    for index, layer in enumerate(parts.layers):
        hidden = call_layer(layer, hidden, calls[index], attends[index])
    parts.head(hidden)
    device.synchronize()


def _attend(
    mask: Tensor,
    group: KVCacheSpec,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    weights: LayerWeights,
) -> Tensor:
    query, key, value = (tensor.transpose(0, 1).unsqueeze(0) for tensor in (query, key, value))
    attention = with_score_changes(matmul_attention, group.softcap, weights)
    output = attention(query, key, value, mask, scale, group.float32_scores)
    return output.squeeze(0).transpose(0, 1)
