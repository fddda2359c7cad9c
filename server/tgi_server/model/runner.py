"""Turns step records into tensors of planned shapes, and the results back into plain data."""

import math
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_protocol.config import Config
from tgi_protocol.messages import ScoredToken
from tgi_server.devices.base import Device
from tgi_server.engine.step import Chunk, ChunkResult, Step
from tgi_server.model.forward import ModelStep
from tgi_server.model.parts import ModelParts
from tgi_server.model.state import allocate_state
from tgi_server.plan.buckets import Shape
from tgi_server.plan.planner import Plan
from tgi_server.sampling.sampler import Sampler, Scores
from tgi_server.sampling.steering import Watermark

_NOT_FINITE = "The model produced NaN or infinity for this request. If --dtype is float16, try bfloat16."


class _Ticket(NamedTuple):
    step: Step
    finite: Tensor
    sampled: Scores | None
    prompt_scores: list[Scores]


class ModelRunner:
    def __init__(self, parts: ModelParts, plan: Plan, device: Device, config: Config) -> None:
        attention = device.make_attention(plan.limits)
        self.state = allocate_state(plan, attention, device.torch_device)
        self._device = device
        self._model = ModelStep(parts, attention, plan.model.cache_groups, self.state, device)
        watermark = Watermark(config.watermark_gamma, config.watermark_delta)
        self._sampler = Sampler(self.state, device, config.max_top_n_tokens, watermark)

    @torch.inference_mode()
    def submit(self, step: Step) -> _Ticket:
        finite = self._forward(step)
        first_rows = list(accumulate((len(chunk.token_ids) for chunk in step.chunks), initial=0))
        for chunk in step.chunks:
            if chunk.history is not None:
                self._sampler.start_slot(chunk.slot, chunk.history)
        sampled = None
        if step.sample_rows:
            rows = [end - 1 for chunk, end in zip(step.chunks, first_rows[1:], strict=True) if chunk.sampling]
            chunks = [chunk for chunk in step.chunks if chunk.sampling]
            sampled = self._sampler.sample(self._logits(rows, step.sample_rows), chunks)
        return _Ticket(step, finite, sampled, self._score_prompts(step, first_rows))

    def collect(self, ticket: _Ticket) -> list[ChunkResult]:
        finite = ticket.finite.tolist()
        sampled = ticket.sampled.read() if ticket.sampled else iter(())
        scored = (row for scores in ticket.prompt_scores for row in scores.read())
        results, at = [], 0
        for chunk in ticket.step.chunks:
            token = next(sampled).keep_top(chunk.top_n_tokens) if chunk.sampling else None
            scores = tuple(next(scored).keep_top(chunk.top_n_tokens) for _ in chunk.score_ids)
            sound = all(finite[at : (at := at + len(chunk.token_ids))])
            results.append(_result(sound, token, scores))
        return results

    @torch.inference_mode()
    def warm(self, shape: Shape) -> None:
        if shape.kind == "sample":
            self._sampler.warm(lambda: self._logits([], shape.tokens))
        else:
            self._forward(Step(shape=shape, chunks=(), sample_rows=0)).tolist()
        self._device.synchronize()

    def compilations(self) -> int:
        return self._device.compilations()

    def cpu_fallbacks(self) -> int:
        return self._device.cpu_fallbacks()

    def _forward(self, step: Step) -> Tensor:
        description = self._device.upload(self._model.describe(step))
        return self._device.keep(self._model.forward(step.shape, description))

    def _logits(self, rows: list[int], padded: int) -> Tensor:
        return self._model.logits(self._device.upload_ints(rows, padded))

    def _score_prompts(self, step: Step, first_rows: list[int]) -> list[Scores]:
        if not step.score_rows:
            return []
        rows = [row for pair in zip(step.chunks, first_rows, strict=False) for row in _scoring_rows(*pair)]
        targets = [token_id for chunk in step.chunks for token_id in chunk.score_ids]
        with_top = any(chunk.top_n_tokens for chunk in step.chunks if chunk.score_ids)
        turns = (slice(at, at + step.score_rows) for at in range(0, len(rows), step.score_rows))
        return [
            self._sampler.score(self._logits(rows[turn], step.score_rows), targets[turn], with_top)
            for turn in turns
        ]


def _scoring_rows(chunk: Chunk, first_row: int) -> range:
    """A token's score comes from the hidden state of the token before it."""
    start = first_row + chunk.score_start - 1 - chunk.start
    return range(start, start + len(chunk.score_ids))


def _result(sound: bool, token: ScoredToken | None, scores: tuple[ScoredToken, ...]) -> ChunkResult:
    if not sound or not all(math.isfinite(each.logprob) for each in (token, *scores) if each is not None):
        return ChunkResult(error=_NOT_FINITE)
    return ChunkResult(token=token, prompt_scores=scores)
