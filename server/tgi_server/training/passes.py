"""One micro-batch through the served model and back, in pieces of a layer each.

A pass is a generator. It yields the name of its next piece, and between two pieces the engine may serve.
"""

import contextlib
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.attention.flat import matmul_attention, torch_attention, with_softcap
from tgi_server.layers.linear import leading_rows_frozen
from tgi_server.layers.lora import LoRALinear, LoRAMapping
from tgi_server.model.parts import ModelParts, call_layer
from tgi_server.planner.specs import TRAINING_HEAD_ROWS, ModelSpec
from tgi_server.platforms.interface import Device
from tgi_server.training.batches import MicroBatch
from tgi_server.training.learner import Learner

Unit = tuple[str, int]  # its kind, and its tokens


class Riders(NamedTuple):
    """A serving step's prompt tokens, which go through the layers in front of a micro-batch."""

    token_ids: Tensor
    positions: Tensor
    attention_of: Callable[[int], Callable[..., Tensor]]  # by layer


class Rig(NamedTuple):
    parts: ModelParts
    lora_mapping: LoRAMapping
    model: ModelSpec
    device: Device


class Pass:
    def __init__(
        self, rig: Rig, learner: Learner, batch: MicroBatch, weight: float, seed: int | None
    ) -> None:
        """Each token's loss counts `weight` times. Without a seed it only measures, and learns nothing."""
        self.loss = 0.0
        self._rig = rig
        self._learner = learner
        self._batch = batch
        self._weight = weight
        self._seed = seed
        self._length = len(batch.token_ids)
        self._riders: Riders | None = None
        self._front = 0
        self._hidden: Tensor | None = None
        self._layers: list[tuple[Tensor, Tensor]] = []  # each one's input and output

    @property
    def takes_riders(self) -> bool:
        return self._hidden is None and self._seed is not None

    @property
    def variant(self) -> tuple[int, bool]:
        """Its length, and whether it takes gradients: each pair compiles by itself."""
        return self._length, self._seed is not None

    def pieces(self) -> Generator[Unit, None, None]:
        yield "forward", self._length
        if self._hidden is None:
            self._embed()
        while len(self._layers) < len(self._rig.parts.layers):
            self._forward()
            yield "forward", self._length
        assert self._hidden is not None
        last = self._hidden.detach().requires_grad_(self._seed is not None)
        for at in range(0, len(self._batch.rows), TRAINING_HEAD_ROWS):
            yield "head", 0
            self._score(last, slice(at, at + TRAINING_HEAD_ROWS))
        gradient = last.grad
        while gradient is not None and self._layers[-1:] and self._layers[-1][1].requires_grad:
            yield "backward", self._length
            entered, left = self._layers.pop()
            left.backward(gradient)
            gradient = entered.grad

    def forward_with(self, riders: Riders) -> Tensor:
        """All the layers at once. Returns the riders' hidden states."""
        self._riders, self._front = riders, len(riders.token_ids)
        with torch.inference_mode(False):
            self._embed()
            while len(self._layers) < len(self._rig.parts.layers):
                self._forward()
        assert self._hidden is not None
        return self._hidden.detach()[:, : self._front]

    @torch.no_grad()
    def _embed(self) -> None:
        device, batch = self._rig.device, self._batch
        token_ids, positions = device.upload(batch.token_ids), device.upload(batch.positions)
        owners = device.upload(batch.owners)
        self._masks = {}
        for group in self._rig.model.cache_groups:
            distance = positions[:, None] - positions
            hidden = (
                (owners[:, None] != owners) | (distance < 0) | (distance >= (group.window or self._length))
            )
            dtype = getattr(torch, device.spec.activation_dtype)
            mask = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)[None, None]
            self._masks.update(dict.fromkeys(group.layers, (mask, group.softcap)))
        if self._riders is not None:
            token_ids = torch.cat([self._riders.token_ids, token_ids])
            positions = torch.cat([self._riders.positions, positions])
        with self._training(0):
            self._hidden, self._calls = self._rig.parts.embed(token_ids, positions)

    def _forward(self) -> None:
        assert self._hidden is not None
        index = len(self._layers)
        entered = self._hidden.detach().requires_grad_(self._hidden.requires_grad)
        with self._training(self._front), torch.set_grad_enabled(self._seed is not None):
            torch.manual_seed(hash((self._seed, index)) % 2**63)  # for dropout; serving draws on the host
            layer, attend = self._rig.parts.layers[index], partial(self._attend, index)
            self._hidden = call_layer(layer, entered, self._calls[index], attend=attend)
        self._layers.append((entered, self._hidden))

    def _attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        own = [heads[self._front :].transpose(0, 1)[None] for heads in (query, key, value)]
        attention: Any = matmul_attention if self._rig.device.compiles_each_shape else torch_attention
        mask, softcap = self._masks[layer]
        output = with_softcap(attention, softcap)(own[0], own[1], own[2], mask, scale)[0].transpose(0, 1)
        if self._riders is None:
            return output
        with torch.no_grad():
            theirs = self._riders.attention_of(layer)(
                *(heads[: self._front] for heads in (query, key, value)), scale
            )
        return torch.cat([theirs, output])

    def _score(self, last: Tensor, turn: slice) -> None:
        device, count = self._rig.device, len(self._batch.rows[turn])
        length = TRAINING_HEAD_ROWS if device.compiles_each_shape else count
        rows = device.upload(np.resize(self._batch.rows[turn] + self._front, length))
        targets = device.upload(np.resize(self._batch.targets[turn], length))
        weights = device.upload(np.float32(self._weight) * (np.arange(length) < count))
        with self._training(0), torch.set_grad_enabled(self._seed is not None):
            logits = self._rig.parts.head(last.index_select(1, rows)).float()
            loss = (functional.cross_entropy(logits, targets, reduction="none") * weights).sum()
        if loss.requires_grad:
            loss.backward()
        self.loss += loss.item()

    @contextlib.contextmanager
    def _training(self, front: int) -> Iterator[None]:
        def add_terms(layer: LoRALinear, base: Tensor, inputs: Tensor) -> Tensor:
            if not front:
                return self._learner.add_term(layer.name, base, inputs)
            with torch.no_grad():
                theirs = layer.add_served(base[..., :front, :], inputs[..., :front, :])
            own = self._learner.add_term(layer.name, base[..., front:, :], inputs[..., front:, :])
            return torch.cat([theirs, own], -2)

        self._rig.lora_mapping.override = add_terms
        try:
            with leading_rows_frozen(front):
                yield
        finally:
            self._rig.lora_mapping.override = None
