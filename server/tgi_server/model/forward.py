"""The model's part of a step: tensors in, tensors out, with no host read and no shape but the plan's."""

from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from tgi_protocol.messages import StepKind
from tgi_server.devices.base import Device
from tgi_server.engine.step import PENDING, Step
from tgi_server.model.attention import LayerCache, PagedAttention
from tgi_server.model.parts import LayerCall, ModelParts, call_layer
from tgi_server.model.state import State
from tgi_server.plan.buckets import Shape, ShapeKind
from tgi_server.plan.facts import CacheGroup


class _Begun(NamedTuple):
    hidden: Tensor
    calls: list[LayerCall]  # by layer
    prepared: dict[int, Any]  # by layer


class ModelStep:
    """`state` is the one exception to passing tensors in: it is never rebound, so a graph may hold it."""

    def __init__(
        self,
        parts: ModelParts,
        attention: PagedAttention,
        groups: tuple[CacheGroup, ...],
        state: State,
        device: Device,
    ) -> None:
        self._parts = parts
        self._layers = list(parts.layers)
        self._attention = attention
        self._groups = groups
        self._state = state
        self._run_layer = device.accelerate_layer(_run_layer)
        self._begin, self._end = device.compile(self.begin), device.compile(self.end)
        self._forward = {kind: device.capture(self._run_all, kind) for kind in get_args(StepKind)}
        self.logits = device.capture(device.compile(self._logits), "sample")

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

    def forward(self, shape: Shape, description: Tensor) -> Tensor:
        """Leaves the last hidden states in the state, and returns whether each token's are finite."""
        return self._forward[shape.kind](shape.kind, shape.tokens, shape.blocks, description)

    def begin(self, kind: ShapeKind, tokens: int, blocks: int, description: Tensor) -> _Begun:
        token_ids, positions, slots = description[: 3 * tokens].view(3, tokens).unbind()
        sampled = self._state.last_tokens.index_select(0, slots)
        token_ids = torch.where(token_ids == PENDING, sampled, token_ids)
        prepared = {}
        for group in self._groups:
            shared = self._attention.prepare(
                kind, tokens, blocks, description[3 * tokens :], positions, group
            )
            prepared.update(dict.fromkeys(group.layers, shared))
        hidden, calls = self._parts.embed(token_ids.long(), positions.long())
        return _Begun(hidden, calls, prepared)

    def run_layers(self, indices: Iterable[int], begun: _Begun) -> Tensor:
        hidden, calls, prepared = begun
        for index in indices:
            layer, cache = self._layers[index], self._state.caches[index]
            hidden = self._run_layer(layer, self._attention, hidden, calls[index], cache, prepared[index])
        return hidden

    def end(self, hidden: Tensor) -> Tensor:
        rows = hidden.squeeze(0)
        self._state.hidden.index_copy_(0, torch.arange(len(rows), device=rows.device), rows)
        return rows.float().sum(-1).isfinite()

    def _run_all(self, kind: ShapeKind, tokens: int, blocks: int, description: Tensor) -> Tensor:
        begun = self._begin(kind, tokens, blocks, description)
        return self._end(self.run_layers(range(len(self._layers)), begun))

    def _logits(self, rows: Tensor) -> Tensor:
        """Applies the head only where logits are needed."""
        return self._parts.head(self._state.hidden.index_select(0, rows)[None]).float()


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
