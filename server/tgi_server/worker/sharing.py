"""Heterogeneous batching: a prefill and a training forward pass, in one pass through the base weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tgi_server.engine.step import RunnerWrapper, Step
from tgi_server.layers.attention.token_layout import TokenLayout
from tgi_server.platforms.interface import Device
from tgi_server.training.passes import Riders
from tgi_server.training.trainer import Trainer
from tgi_server.worker.model_runner import ModelRunner


class SharingRunner(RunnerWrapper):
    trainer: Trainer | None = None

    def __init__(self, runner: ModelRunner, device: Device) -> None:
        super().__init__(runner)
        self._model = runner
        self._device = device

    def submit(self, step: Step) -> Any:
        trainer = self.trainer
        if trainer is None or step.bucket.kind != "prefill" or (shared := trainer.offered_pass()) is None:
            return super().submit(step)
        token_ids = [token_id for chunk in step.chunks for token_id in chunk.token_ids]
        columns = token_ids, TokenLayout.of(step).positions.tolist()

        def run_layers(attend: Callable[..., Tensor]) -> Tensor:
            with torch.inference_mode(False):
                token_ids, positions = (
                    self._device.upload_ints(each, step.bucket.tokens).long() for each in columns
                )
            try:
                return shared.forward_with(Riders(token_ids, positions, attend))
            except Exception as error:
                trainer.fail(error)  # the step is tried again, without it
                raise

        return self._model.submit(step, run_layers)
