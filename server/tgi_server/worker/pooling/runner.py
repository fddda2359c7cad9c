"""Runs one pooling model's steps."""

import time

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.step import PoolingResult, PoolingStep
from tgi_server.model.pooling.checkpoint import PoolingCheckpoint
from tgi_server.model.pooling.loading import load_pooling_model
from tgi_server.planner.pooling import PoolingPlan
from tgi_server.platforms.interface import Device
from tgi_server.worker.pooling.poolers import make_pooler

_TOKEN_IDS, _ATTENDED, _TYPE_IDS, _POOLED = range(4)  # the planes of a step's one upload


class PoolingRunner:
    """Owns a pooling model on its device. It keeps nothing from one step to the next."""

    def __init__(self, source: PoolingCheckpoint, plan: PoolingPlan, device: Device) -> None:
        self._device = device
        self._model = load_pooling_model(source, plan, device)
        self._pooler = make_pooler(source, device)
        # Some models find their positions or their last token from this id.
        self._padding_id = getattr(self._model.config, "pad_token_id", None) or 0
        self._takes_types = getattr(self._model.config, "type_vocab_size", 0) > 1
        self._run = device.capture(device.compile(self._forward), "prefill")

    def run(self, step: PoolingStep) -> PoolingResult:
        inputs = self._padding(step.rows, step.length)
        for row, (token_ids, pooling) in enumerate(step.inputs):
            inputs[_TOKEN_IDS, row, : len(token_ids)] = token_ids
            inputs[_ATTENDED, row, : len(token_ids)] = 1
            inputs[_TYPE_IDS, row, : len(pooling.type_ids)] = np.frombuffer(pooling.type_ids, np.uint8)
            inputs[_POOLED, row, pooling.skipped_tokens : len(token_ids)] = 1
        self._device.synchronize()  # so that the generator's steps in flight do not count as this one's time
        started = time.perf_counter()
        rows = zip(self._compute(inputs), step.inputs, strict=False)
        results = (self._pooler.unpad(result, len(token_ids)) for result, (token_ids, _) in rows)
        values = [each.tobytes() if np.isfinite(each).all() else None for each in results]
        return PoolingResult(values, time.perf_counter() - started)

    def _padding(self, rows: int, length: int) -> NDArray[np.int32]:
        inputs = np.zeros((_POOLED + 1, rows, length), np.int32)
        inputs[_TOKEN_IDS] = self._padding_id
        inputs[_ATTENDED, :, 0] = 1  # a row that sees no token would give NaN
        return inputs

    def _compute(self, inputs: NDArray[np.int32]) -> NDArray[np.float32]:
        with torch.inference_mode():
            return self._run(self._device.upload(inputs)).cpu().numpy()

    def _forward(self, inputs: Tensor) -> Tensor:
        token_ids, attended, type_ids, pooled = inputs.long().unbind()
        types = {"token_type_ids": type_ids} if self._takes_types else {}
        return self._pooler.pool(self._model(token_ids, attention_mask=attended, **types), pooled).float()
