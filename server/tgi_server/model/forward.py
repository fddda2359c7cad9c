"""The model's part of a step: tensors in, tensors out, with no host read and no shape but the plan's."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tgi_server.devices.base import Device
from tgi_server.engine.step import PENDING, Step
from tgi_server.model.attention import LayerCache, PagedAttention
from tgi_server.model.parts import LayerCall, ModelParts, call_layer
from tgi_server.model.state import State
from tgi_server.plan.buckets import Shape
from tgi_server.plan.facts import CacheGroup


class ModelStep:
    def __init__(
        self, parts: ModelParts, attention: PagedAttention, groups: tuple[CacheGroup, ...], device: Device
    ) -> None:
        self._parts = parts
        self._layers = list(parts.layers)
        self._attention = attention
        self._groups = groups
        self._run_layer = device.accelerate_layer(_run_layer)

    def describe(self, step: Step) -> NDArray[np.int32]:
        """One array, for one transfer. Per token: id, position and slot; then the attention's part."""
        tokens = np.zeros((3, step.shape.tokens), np.int32)
        at = 0
        for chunk in step.chunks:
            own = slice(at, at := at + len(chunk.token_ids))
            tokens[0, own] = chunk.token_ids
            tokens[1, own] = range(chunk.start, chunk.end)
            tokens[2, own] = chunk.slot
        return np.concatenate([tokens.ravel(), self._attention.describe(step)])

    def forward(self, shape: Shape, description: Tensor, state: State) -> Tensor:
        """Leaves the last hidden states in `state`, and returns whether each token's are finite."""
        token_ids, positions, slots = description[: 3 * shape.tokens].view(3, shape.tokens).unbind()
        token_ids = torch.where(token_ids == PENDING, state.last_tokens.index_select(0, slots), token_ids)
        prepared = {}
        for group in self._groups:
            shared = self._attention.prepare(shape, description[3 * shape.tokens :], positions, group)
            prepared.update(dict.fromkeys(group.layers, shared))
        hidden, calls = self._parts.embed(token_ids.long(), positions.long())
        hidden = self.run_layers(range(len(self._layers)), hidden, calls, prepared, state)[0]
        state.hidden[: shape.tokens].copy_(hidden)
        return hidden.float().sum(-1).isfinite()

    def run_layers(
        self,
        indices: Iterable[int],
        hidden: Tensor,
        calls: list[LayerCall],
        prepared: dict[int, Any],
        state: State,
    ) -> Tensor:
        for index in indices:
            hidden = self._run_layer(
                self._layers[index],
                self._attention,
                hidden,
                calls[index],
                state.caches[index],
                prepared[index],
            )
        return hidden

    def logits(self, rows: Tensor, state: State) -> Tensor:
        """Applies the head only where logits are needed."""
        return self._parts.head(state.hidden.index_select(0, rows)[None]).float()


def _run_layer(
    layer: nn.Module,
    attention: PagedAttention,
    hidden: Tensor,
    call: LayerCall,
    cache: LayerCache,
    prepared: Any,
) -> Tensor:
    """The layer and its cache are arguments, so that one compiled graph serves every layer."""
    return call_layer(layer, hidden, call, attend=partial(attention.attend, cache, prepared))
