"""Turns step records into tensors of planned shapes, and the results back into plain data."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.engine.step import Chunk, ChunkResult, Step
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.model.parts import ModelParts
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import Plan
from tgi_server.platforms.interface import Device
from tgi_server.worker.forward import ModelStep, OwnLayers
from tgi_server.worker.input_batch import Transfers
from tgi_server.worker.sampling.logits_processors import Watermark
from tgi_server.worker.sampling.sampler import Sampler
from tgi_server.worker.state import allocate_state


class _Ticket(NamedTuple):
    step: Step
    report: Tensor
    scorings: list[Tensor]


class ModelRunner:
    _step_type = ModelStep

    def __init__(self, parts: ModelParts, plan: Plan, device: Device, config: Config) -> None:
        attention = self._make_attention(plan, device)
        self.state = allocate_state(plan, attention, device.torch_device)
        self._device = device
        self._transfers = Transfers(plan, attention)
        self._model = self._step_type(
            parts, attention, plan.model.cache_groups, self.state, device, self._transfers
        )
        sizes = (shape.tokens for shape in plan.buckets.sample)
        self._first_rows = {size: device.upload_ints(range(size), size) for size in sizes}
        watermark = Watermark(config.sampling.watermark_gamma, config.sampling.watermark_delta)
        self._sampler = Sampler(self.state, device, config.sampling.max_top_n_tokens, watermark)

    @torch.inference_mode()
    def submit(self, step: Step, own_layers: OwnLayers | None = None) -> _Ticket:
        report = self._model.forward_through(step, own_layers) if own_layers else self._model.forward(step)
        for chunk in step.chunks:
            if chunk.history is not None:
                self._sampler.start_slot(chunk.slot, chunk.history)
        if step.sample_rows:
            sampled = [chunk for chunk in step.chunks if chunk.sampling]
            report = self._sampler.sample(self._logits(step.sample_rows), sampled)
        else:
            report = self._device.keep(report)
        return _Ticket(step, report, self._score_prompts(step))

    def collect(self, ticket: _Ticket) -> list[ChunkResult]:
        scorings = [scoring.tolist() for scoring in ticket.scorings]
        return self._transfers.unpack(ticket.step, ticket.report.tolist(), scorings)

    @torch.inference_mode()
    def warm(self, shape: Bucket) -> None:
        if shape.kind == "sample":
            self._sampler.warm(lambda: self._logits(shape.tokens))
        else:
            self._device.keep(self._model.forward(Step(bucket=shape, chunks=(), sample_rows=0))).tolist()
        self._device.synchronize()

    def compilations(self) -> int:
        return self._device.compilations()

    def cpu_fallbacks(self) -> int:
        return self._device.cpu_fallbacks()

    def _make_attention(self, plan: Plan, device: Device) -> AttentionBackend:
        return device.make_attention(plan.limits)

    def _logits(self, rows: int) -> Tensor:
        return self._model.logits(self._first_rows[rows])

    def _score_prompts(self, step: Step) -> list[Tensor]:
        if not step.score_rows:
            return []
        first_rows = accumulate((len(chunk.token_ids) for chunk in step.chunks), initial=0)
        rows = [row for pair in zip(step.chunks, first_rows, strict=False) for row in _scoring_rows(*pair)]
        targets = [token_id for chunk in step.chunks for token_id in chunk.score_ids]
        with_top = any(chunk.top_n_tokens for chunk in step.chunks if chunk.score_ids)
        scorings = []
        for at in range(0, len(rows), step.score_rows):
            turn = slice(at, at + step.score_rows)
            self._sampler.load(rows[turn])
            scorings.append(self._sampler.score(self._logits(step.score_rows), targets[turn], with_top))
        return scorings


def _scoring_rows(chunk: Chunk, first_row: int) -> range:
    """A token's score comes from the hidden state of the token before it."""
    start = first_row + chunk.score_start - 1 - chunk.start
    return range(start, start + len(chunk.score_ids))
