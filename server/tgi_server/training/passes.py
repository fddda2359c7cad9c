"""The forward and backward pass of one micro-batch through the served model, a layer at a time."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.engine.step import Step, TrainingUnit
from tgi_server.layers.attention.backend import LayerWeights
from tgi_server.layers.attention.dense import (
    additive_mask,
    matmul_attention,
    torch_attention,
    with_score_changes,
)
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.layers.linear import leading_rows_frozen
from tgi_server.layers.lora import LoRALinear, LoRAMapping
from tgi_server.model.parts import ModelParts, call_layer
from tgi_server.planner.specs import TRAINING_HEAD_ROWS, ModelSpec
from tgi_server.platforms.interface import Device
from tgi_server.training.batches import MicroBatch
from tgi_server.training.learner import TrainableAdapter

# Returns a serving step's attention for the layer of this index.
AttentionOf = Callable[[int], Callable[..., Tensor]]


class ServedModel(NamedTuple):
    """What training uses of a rank's loaded model."""

    parts: ModelParts
    lora_mapping: LoRAMapping
    spec: ModelSpec  # of the whole model, not of the rank's part
    device: Device


class TrainingPass:
    """One micro-batch's pass, which adds its gradients to the adapter's. Every rank runs the same one."""

    def __init__(
        self,
        model: ServedModel,
        adapter: TrainableAdapter,
        batch: MicroBatch,
        loss_weight: float,
        seed: int | None,
    ) -> None:
        """Each token's loss is multiplied by `loss_weight`. Without a seed, it computes only the loss."""
        self.loss = 0.0
        self._model = model
        self._adapter = adapter
        self._batch = batch
        self._loss_weight = loss_weight
        self._seed = seed
        self._has_gradients = seed is not None
        self._length = len(batch.token_ids)
        # In a shared pass, a prefill step's tokens come before the micro-batch's.
        self._serving_rows = 0
        self._serving_attention: AttentionOf | None = None
        self._activations: list[tuple[Tensor, Tensor]] = []  # each layer's input and output

    def units(self) -> Iterator[TrainingUnit]:
        """Runs the pass. It yields each unit before running it, so that the engine may serve in between."""
        unit = partial(TrainingUnit, tokens=self._length, has_gradients=self._has_gradients)
        while (index := len(self._activations)) < len(self._model.parts.layers):
            yield unit("forward", index=index)
            if not self._activations:
                self._embed()
            if index == len(self._activations):  # otherwise a prefill step has run all the layers
                self._forward_layer()
        hidden = self._hidden.detach().requires_grad_(self._has_gradients)
        for start in range(0, len(self._batch.loss_rows), TRAINING_HEAD_ROWS):
            yield unit("head", index=start)
            self._add_loss(hidden, slice(start, start + TRAINING_HEAD_ROWS))
        gradient = hidden.grad
        # It stops above the layers that have no LoRA weights at or below them.
        while gradient is not None and self._activations and self._activations[-1][1].requires_grad:
            yield unit("backward", index=len(self._activations) - 1)
            inputs, outputs = self._activations.pop()
            # A layer may lead back into a graph that is needed again: that of the keys and values that it
            # shares, or that of its own embeddings.
            outputs.backward(gradient, retain_graph=True)
            gradient = inputs.grad
        if gradient is not None and self._embedded.requires_grad:  # an adapted linear precedes the layers
            self._embedded.backward(gradient)

    def forward_with(self, step: Step, attention_of: AttentionOf) -> Tensor:
        """Runs all the layers on a prefill step and the micro-batch, and returns the step's hidden states."""
        self._serving_rows, self._serving_attention = step.bucket.tokens, attention_of
        token_ids = [token_id for chunk in step.chunks for token_id in chunk.token_ids]
        columns = token_ids, TokenLayout.of(step.chunks).positions.tolist()
        with torch.inference_mode(False):
            self._embed(
                *(self._model.device.upload_ints(each, step.bucket.tokens).long() for each in columns)
            )
            for _ in self._model.parts.layers:
                self._forward_layer()
        return self._hidden.detach()[:, : self._serving_rows]

    def _embed(self, serving_ids: Tensor | None = None, serving_positions: Tensor | None = None) -> None:
        device, batch = self._model.device, self._batch
        token_ids, positions = device.upload(batch.token_ids), device.upload(batch.positions)
        example_ids, dtype = device.upload(batch.example_ids), getattr(torch, device.spec.activation_dtype)
        self._masks = {}
        for group in self._model.spec.cache_groups:
            is_masked = (example_ids[:, None] != example_ids) | group.hides(positions, positions[:, None])
            mask = additive_mask(group, is_masked, positions, positions, dtype)
            self._masks.update(dict.fromkeys(group.layers, (mask, group)))
        if serving_ids is not None and serving_positions is not None:
            token_ids = torch.cat([serving_ids, token_ids])
            positions = torch.cat([serving_positions, positions])
        with self._training_adapter(self._serving_rows), torch.set_grad_enabled(self._has_gradients):
            torch.manual_seed(hash((self._seed, -1)) % 2**63)
            self._embedded, self._calls = self._model.parts.embed(token_ids, positions)
        self._hidden = self._embedded

    def _forward_layer(self) -> None:
        index = len(self._activations)
        inputs = self._hidden.detach().requires_grad_(self._hidden.requires_grad)
        with self._training_adapter(self._serving_rows), torch.set_grad_enabled(self._has_gradients):
            # Only dropout uses torch's generator, as serving draws its random numbers on the host.
            torch.manual_seed(hash((self._seed, index)) % 2**63)
            layer, attend = self._model.parts.layers[index], partial(self._attend, index)
            self._hidden = call_layer(layer, inputs, self._calls[index], attend=attend)
        self._activations.append((inputs, self._hidden))

    def _attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float, weights: LayerWeights
    ) -> Tensor:
        rows = self._serving_rows
        trained = [heads[rows:].transpose(0, 1)[None] for heads in (query, key, value)]
        attention: Any = matmul_attention if self._model.device.compiles_each_bucket else torch_attention
        mask, group = self._masks[layer]
        output = with_score_changes(attention, group.softcap, weights)(
            trained[0], trained[1], trained[2], mask, scale, group.float32_scores
        )
        output = output[0].transpose(0, 1)
        if self._serving_attention is None:
            return output
        with torch.no_grad():
            served = self._serving_attention(layer)(query[:rows], key[:rows], value[:rows], scale, weights)
        return torch.cat([served, output])

    def _add_loss(self, hidden: Tensor, part: slice) -> None:
        """Applies the head to some of the loss rows, and backpropagates their loss as far as `hidden`."""
        device, count = self._model.device, len(self._batch.loss_rows[part])
        length = TRAINING_HEAD_ROWS if device.compiles_each_bucket else count
        rows = device.upload(np.resize(self._batch.loss_rows[part] + self._serving_rows, length))
        labels = device.upload(np.resize(self._batch.labels[part], length))
        weights = device.upload(np.float32(self._loss_weight) * (np.arange(length) < count))
        with self._training_adapter(0), torch.set_grad_enabled(self._has_gradients):
            logits = self._model.parts.head(hidden.index_select(1, rows)).float()
            loss = (functional.cross_entropy(logits, labels, reduction="none") * weights).sum()
        if loss.requires_grad:
            loss.backward()
        self.loss += loss.item()

    @contextlib.contextmanager
    def _training_adapter(self, serving_rows: int) -> Iterator[None]:
        """Makes the LoRA layers apply the adapter in training. The first `serving_rows` keep their own."""

        def add_lora(layer: LoRALinear, base: Tensor, inputs: Tensor) -> Tensor:
            if not (rows := serving_rows):
                return self._adapter.apply(layer.name, base, inputs)
            with torch.no_grad():
                served = layer.add_served(base[..., :rows, :], inputs[..., :rows, :])
            trained = self._adapter.apply(layer.name, base[..., rows:, :], inputs[..., rows:, :])
            return torch.cat([served, trained], -2)

        self._model.lora_mapping.override = add_lora
        try:
            with leading_rows_frozen(serving_rows):
                yield
        finally:
            self._model.lora_mapping.override = None
