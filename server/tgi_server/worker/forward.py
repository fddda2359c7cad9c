"""The model's part of a step: tensors in, tensors out, with no host read and no shape but the plan's."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, get_args

import torch
from torch import Tensor, nn

from tgi_server.engine.step import PENDING, Step
from tgi_server.layers.attention.backend import AttentionBackend, LayerCache
from tgi_server.layers.decoder import LayerCall, LayerInputs, Layers
from tgi_server.model.parts import ModelParts, call_layer
from tgi_server.planner.buckets import Bucket, BucketKind
from tgi_server.planner.specs import KVCacheSpec
from tgi_server.platforms.interface import Device
from tgi_server.protocol.messages import StepKind
from tgi_server.worker.input_batch import Transfers
from tgi_server.worker.state import State, overwrite

# Takes the attention, whose first argument is a layer's index, and gives the last layer's output.
OwnLayers = Callable[[Callable[..., Tensor]], Tensor]


class ModelStep:
    """`state` is the one exception to passing tensors in: it is never rebound, so a graph may hold it."""

    def __init__(
        self,
        parts: ModelParts,
        attention: AttentionBackend,
        groups: tuple[KVCacheSpec, ...],
        state: State,
        device: Device,
        transfers: Transfers,
    ) -> None:
        self._parts = parts
        self._layers = list(parts.layers)
        self._attention = attention
        self._groups = groups
        self._state = state
        self._run_layer = device.accelerate_layer(_run_layer)
        run_layers = partial(self.run_layers, range(len(self._layers)))
        self._run_layers = device.accelerate_layers(Layers(run_layers, self._example, len(state.hidden)))
        self._describe = lambda step: device.upload(transfers.pack(step))
        self._begin, self._end = device.compile(self.begin), device.compile(self.end)
        self._forward = {kind: device.capture(self._run_all, kind) for kind in get_args(StepKind)}
        self.logits = device.capture(device.compile(self._logits), "sample")

    def forward(self, step: Step) -> Tensor:
        """Leaves the hidden states and the rows' inputs in the state; returns which tokens are finite."""
        shape = step.bucket
        return self._forward[shape.kind](shape.kind, shape.tokens, shape.blocks, self._describe(step))

    def forward_through(self, step: Step, run_layers: OwnLayers) -> Tensor:
        """The same, with nothing compiled or captured, and the layers left to the caller."""
        shape, description = step.bucket, self._describe(step)
        prepared = self.begin(shape.kind, shape.tokens, shape.blocks, description).prepared

        def attend(layer: int, *arguments: Any) -> Tensor:
            return self._attention.attend(self._state.caches[layer], prepared[layer], *arguments)

        return self.end(run_layers(attend), description)

    def begin(self, kind: BucketKind, tokens: int, blocks: int, description: Tensor) -> LayerInputs:
        token_ids, positions, contexts = self._read(tokens, description)
        prepared = {}
        for group in self._groups:
            shared = self._attention.prepare(kind, tokens, blocks, contexts, positions, group)
            prepared.update(dict.fromkeys(group.layers, shared))
        hidden, calls = self._parts.embed(token_ids.long(), positions.long())
        return LayerInputs(hidden, calls, prepared)

    def run_layers(self, indices: Iterable[int], layer_inputs: LayerInputs) -> Tensor:
        hidden, calls, prepared = layer_inputs
        for index in indices:
            layer, cache = self._layers[index], self._state.caches[index]
            hidden = self._run_layer(layer, self._attention, hidden, calls[index], cache, prepared[index])
        return hidden

    def end(self, hidden: Tensor, description: Tensor) -> Tensor:
        state, rows = self._state, hidden.squeeze(0)
        given = description[-self._row_floats(len(rows)) :].view(-1, state.row_inputs.shape[1])
        # The sampler's shape may have more rows than this one; all of those get the last row, of padding.
        sources = torch.arange(len(state.row_inputs), device=rows.device).clamp(max=len(given) - 1)
        overwrite(state.row_inputs, given.index_select(0, sources))
        overwrite(state.hidden, rows)
        overwrite(state.finite, finite := rows.float().sum(-1).isfinite().float())
        return finite

    def _read(self, tokens: int, description: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The token ids, their positions, and the attention's part."""
        description = description[: -self._row_floats(tokens)].int()
        token_ids, positions, slots = description[: 3 * tokens].view(3, tokens).unbind()
        sampled = self._state.last_tokens.index_select(0, slots)
        return torch.where(token_ids == PENDING, sampled, token_ids), positions, description[3 * tokens :]

    def _row_floats(self, tokens: int) -> int:
        most_rows, width = self._state.row_inputs.shape
        return (min(tokens, most_rows) + 1) * width

    def _run_all(self, kind: BucketKind, tokens: int, blocks: int, description: Tensor) -> Tensor:
        layer_inputs = self._begin(kind, tokens, blocks, description)
        return self._end(self._run_layers(layer_inputs), description)

    def _example(self, tokens: int) -> LayerInputs:
        step = Step(bucket=Bucket("prefill", tokens), chunks=(), sample_rows=0)
        return self.begin("prefill", tokens, 0, self._describe(step))

    def _logits(self, indices: Tensor) -> Tensor:
        """Applies the head only where logits are needed: for these rows of the state's inputs."""
        rows = self._state.row_inputs[:, 0].index_select(0, indices).long()
        return self._parts.head(self._state.hidden.index_select(0, rows)[None]).float()


def _run_layer(
    layer: nn.Module,
    attention: AttentionBackend,
    hidden: Tensor,
    call: LayerCall,
    cache: LayerCache,
    prepared: Any,
) -> Tensor:
    """The layer and its cache are arguments, so that one compiled graph serves every layer."""
    return call_layer(layer, hidden, call, attend=partial(attention.attend, cache, prepared))
