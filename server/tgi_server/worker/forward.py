"""The model's forward pass: tensors in and tensors out, with no host read and no shape but the bucket's."""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from tgi_server.engine.step import Step
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.padded import PaddedRows
from tgi_server.layers.decoder import LayerCall, LayerInputs, Layers
from tgi_server.layers.recurrent.metadata import StateMetadata
from tgi_server.layers.recurrent.operators import PooledRecurrence
from tgi_server.model.hf_fallback import call_model
from tgi_server.model.latent_attention import keep_latents
from tgi_server.model.parts import ModelParts, call_layer
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.specs import KVCacheSpec
from tgi_server.platforms.interface import Device
from tgi_server.worker.features import FeatureLayout
from tgi_server.worker.input_batch import InputBatch, InputBatchFormat
from tgi_server.worker.state import State


class ModelForward(Protocol):
    """One way through the stock model."""

    def run(self, bucket: Bucket, upload: Tensor) -> Tensor:
        """Runs a step, writes its KV cache, and returns the hidden states as [1, tokens, hidden_size]."""

    def head(self, hidden: Tensor) -> Tensor:
        """Returns the logits of some of those hidden states, as [rows, vocabulary]."""


class PagedForward:
    """Runs the decoder layers one by one on packed tokens, and gives each our paged attention."""

    def __init__(
        self,
        parts: ModelParts,
        attention: AttentionBackend,
        groups: tuple[KVCacheSpec, ...],
        batch_format: InputBatchFormat,
        state: State,
        device: Device,
        feature_layout: FeatureLayout | None = None,
    ) -> None:
        self.parts = parts
        self._layers = list(parts.layers)
        for group in groups:
            if group.latent is not None:
                for index in group.layers:
                    keep_latents(self._layers[index], group.latent, attention.up_projection)
        self._attention = attention
        self._groups = groups
        self._format = batch_format
        self._state = state
        self._device = device
        self._begin_compiled = device.compile(self.begin)
        self._run_layer = device.accelerate_layer(_run_layer)
        self._feature_layout = feature_layout
        self._save_features_compiled = device.compile(self._save_features)
        # The layers run as one unit, but for a cut before each whose input a draft head reads.
        self._cuts = sorted({0, *(feature_layout.layers if feature_layout else ()), len(self._layers)})
        self._segments = [
            device.accelerate_layers(
                Layers(partial(self._loop, range(*ends)), self._example, len(state.hidden))
            )
            for ends in pairwise(self._cuts)
        ]

    def run(self, bucket: Bucket, upload: Tensor) -> Tensor:
        inputs = self._begin_compiled(bucket, upload)
        hidden = [inputs.hidden]  # at each cut
        for segment in self._segments:
            hidden.append(segment(inputs._replace(hidden=hidden[-1])))
        if self._feature_layout is not None:
            sources = [hidden[self._cuts.index(layer)] for layer in self._feature_layout.layers]
            self._save_features_compiled(self._feature_layout, sources or hidden[-1:])
        return hidden[-1]

    def head(self, hidden: Tensor) -> Tensor:
        return self.parts.head(hidden)

    def begin(self, bucket: Bucket, upload: Tensor) -> LayerInputs:
        """Does all of a step that comes before the first layer."""
        batch = self._format.unpack(bucket, upload, self._state)
        batch.save(self._state)
        return self._layer_inputs(bucket, batch)

    def attention_of(self, inputs: LayerInputs, layer: int) -> Callable[..., Tensor]:
        """Returns a layer's attention for this step, for a caller that runs the layers itself."""
        return partial(self._attention.attend, self._state.caches[layer], inputs.prepared[layer])

    def _layer_inputs(self, bucket: Bucket, batch: InputBatch) -> LayerInputs:
        prepared = {}
        for index, metadata in batch.attention.items():
            shared = self._attention.prepare(bucket, self._groups[index], metadata, batch.positions)
            prepared.update(dict.fromkeys(self._groups[index].layers, shared))
        token_ids, positions = batch.token_ids.long(), batch.rope_positions.long()
        if batch.stage_input is not None:
            hidden = batch.stage_input[None].clone()
            return LayerInputs(hidden, self.parts.layer_calls(hidden, positions), prepared, batch.recurrent)
        embeddings = _with_images(self.parts.embedding, token_ids[None], batch)
        hidden, calls = self.parts.embed(token_ids, positions, embeddings)
        if batch.features is not None:
            calls = [call._replace(kwargs=call.kwargs | {"features": batch.features[None]}) for call in calls]
        return LayerInputs(hidden, _with_deepstack(calls, hidden, batch), prepared, batch.recurrent)

    def _save_features(self, layout: FeatureLayout, hidden: list[Tensor]) -> None:
        assert self._state.feature_rows is not None
        features = hidden[0] if layout.project is None else layout.project(torch.cat(hidden, -1))
        features = (self.parts.final_norm(features) if layout.is_normed else features).squeeze(0)
        layout.store.index_copy_(
            0, self._state.feature_rows[: len(features)].long(), features.to(layout.store.dtype)
        )

    def _loop(self, layers: range, inputs: LayerInputs) -> Tensor:
        (hidden, calls, prepared, indices), state = inputs, self._state
        for index in layers:
            attention = self._attention, state.caches.get(index), prepared.get(index)
            recurrence = (state.recurrent[index], indices) if index in state.recurrent else None
            hidden = self._run_layer(self._layers[index], hidden, calls[index], attention, recurrence)
        return hidden

    def _example(self, tokens: int) -> LayerInputs:
        # A device asks for this in the middle of a real step, so it must leave the state alone.
        step = Step(bucket=Bucket("prefill", tokens), chunks=(), sample_rows=0)
        upload = self._device.upload(self._format.pack(step))
        return self._layer_inputs(step.bucket, self._format.unpack(step.bucket, upload, self._state))


class FallbackForward:
    """Calls the whole stock model with its own attention, for models that the paged path cannot serve.

    Keys and values stay in the block pool, and each step copies its rows out. So continuous batching, the
    prefix cache and preemption need no code of their own here.
    """

    def __init__(
        self,
        model: Any,
        structure: ModelStructure,
        rows: PaddedRows,
        batch_format: InputBatchFormat,
        state: State,
    ) -> None:
        self.model = model
        self._spec = structure.spec
        self._rows = rows
        self._format = batch_format
        self._state = state
        self._embedding = model.get_submodule(structure.embedding_name)
        self._head = model.get_submodule(structure.lm_head_name)
        # Without its head, the model returns its hidden states as its logits.
        model.set_submodule(structure.lm_head_name, nn.Identity())
        groups = enumerate(self._spec.cache_groups)
        self._group_of_layer = {layer: index for index, group in groups for layer in group.layers}

    def run(self, bucket: Bucket, upload: Tensor) -> Tensor:
        caches, dtype = list(self._state.caches.values()), self._state.hidden.dtype
        batch = self._format.unpack(bucket, upload, self._state)
        batch.save(self._state)
        rows, past_length = self._rows.sizes(bucket)
        metadata = [batch.attention[self._group_of_layer[layer]] for layer in range(len(caches))]
        token_ids, positions = (each.long().view(rows, -1) for each in (batch.token_ids, batch.positions))
        mask, past = torch.ones_like(token_ids), None
        if past_length:
            mask = torch.cat([self._rows.past_mask(metadata[0], rows), mask], 1)
            past = [self._rows.read(*pair, rows, dtype) for pair in zip(caches, metadata, strict=True)]
        embeddings = _with_images(self._embedding, token_ids, batch)
        hidden, new = call_model(self.model, self._spec.runner, token_ids, positions, mask, past, embeddings)
        for cache, layer_metadata, pair in zip(caches, metadata, new, strict=True):
            self._rows.write(cache, layer_metadata, pair)
        return hidden.to(dtype).reshape(1, bucket.tokens, -1)

    def head(self, hidden: Tensor) -> Tensor:
        return self._head(hidden)[0]


def _with_images(embedding: nn.Module, token_ids: Tensor, batch: InputBatch) -> Tensor | None:
    """Returns the tokens' embeddings with the images' in their places, or None if the model takes none."""
    if batch.is_image is None or batch.image_embeddings is None:
        return None
    text = embedding(token_ids)
    is_image = batch.is_image.view(*token_ids.shape, 1) > 0
    return torch.where(is_image, batch.image_embeddings[:, : text.shape[-1]].reshape(text.shape), text)


def _with_deepstack(calls: list[LayerCall], hidden: Tensor, batch: InputBatch) -> list[LayerCall]:
    """Gives the first layers the further features of the images, which are added to their outputs."""
    if batch.is_image is None or batch.image_embeddings is None:
        return calls
    size, calls = hidden.shape[-1], list(calls)
    for index in range(min(batch.image_embeddings.shape[1] // size - 1, len(calls))):
        features = batch.image_embeddings[None, :, (index + 1) * size : (index + 2) * size]
        added = torch.where(batch.is_image[:, None] > 0, features, torch.zeros_like(features))
        calls[index] = LayerCall(calls[index].args, calls[index].kwargs, added)
    return calls


def _run_layer(
    layer: nn.Module,
    hidden: Tensor,
    call: LayerCall,
    attention: tuple[AttentionBackend, Any, Any],
    recurrence: tuple[list[Tensor], StateMetadata] | None,
) -> Tensor:
    """Runs one layer. The layer and its caches are arguments, so that one compiled graph serves them all."""
    backend, cache, prepared = attention
    attend = partial(backend.attend, cache, prepared)
    return call_layer(layer, hidden, call, attend, PooledRecurrence(*recurrence) if recurrence else None)
