"""A stage of a pipeline: hidden states come from the stage before, and go to the one after."""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from tgi_server.config.parallel import RankInfo
from tgi_server.engine.step import Runner, RunnerWrapper, Step
from tgi_server.planner.buckets import Bucket
from tgi_server.platforms.interface import Device


class StageRunner(RunnerWrapper):
    def __init__(
        self, runner: Runner, incoming: Tensor | None, outgoing: Tensor, device: Device, rank_info: RankInfo
    ) -> None:
        super().__init__(runner)
        self._incoming = incoming
        self._outgoing = None if rank_info.stage == rank_info.mesh.pipeline - 1 else outgoing
        self._collectives = device.collectives
        self._before, self._after = (
            rank_info.rank - rank_info.mesh.tensor,
            rank_info.rank + rank_info.mesh.tensor,
        )

    def submit(self, step: Step) -> Any:
        self._receive(step.bucket)
        ticket = self._runner.submit(step if self._outgoing is None else _without_the_head(step))
        self._send(step.bucket)
        return ticket

    def warm(self, shape: Bucket) -> None:
        """The exchange comes last, so that all stages compile at once."""
        if shape.kind != "sample" or self._outgoing is None:
            self._runner.warm(shape)
        if shape.kind != "sample":
            self._receive(shape)
            self._send(shape)

    @torch.inference_mode()
    def _receive(self, shape: Bucket) -> None:
        if self._incoming is not None:
            self._collectives.receive(self._incoming[: shape.tokens], self._before)

    @torch.inference_mode()
    def _send(self, shape: Bucket) -> None:
        if self._outgoing is not None:
            self._collectives.send(self._outgoing[: shape.tokens], self._after)


def _without_the_head(step: Step) -> Step:
    chunks = tuple(replace(chunk, sampling=None, score_ids=(), history=None) for chunk in step.chunks)
    return Step(bucket=step.bucket, chunks=chunks, sample_rows=0)
