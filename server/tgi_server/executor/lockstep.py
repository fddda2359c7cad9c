"""One scheduler's steps, run by all the ranks of its replica."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any

from msgspec import msgpack

from tgi_server.config.parallel import RankInfo
from tgi_server.engine.step import ChunkResult, Runner, RunnerWrapper, Step
from tgi_server.executor.rank_rpc import Handlers, Ranks
from tgi_server.planner.buckets import Bucket


class OutOfStepError(BaseException):
    """No Exception, so that the engine does not try again: the other ranks are still in the failed step."""


def step_handlers(runner: Runner, rank_info: RankInfo) -> Handlers:
    def run(argument: bytes) -> bytes:
        ticket = runner.submit(msgpack.decode(argument, type=Step))
        return msgpack.encode(runner.collect(ticket)) if rank_info.rank == _reporter(rank_info) else b""

    def warm(argument: bytes) -> bytes:
        runner.warm(msgpack.decode(argument, type=Bucket))
        return b""

    return {"step": run, "warm": warm, "greet": lambda _: b""}


def _reporter(rank_info: RankInfo) -> int:
    """Every shard of the last stage draws the same tokens, and the first of them tells."""
    return rank_info.mesh.replica_size - rank_info.mesh.tensor


class LockstepRunner(RunnerWrapper):
    def __init__(self, runner: Runner, ranks: Ranks, rank_info: RankInfo) -> None:
        super().__init__(runner)
        self._ranks = ranks
        self._reporter = _reporter(rank_info)
        ranks.call("greet", b"")  # for their counts so far

    def submit(self, step: Step) -> tuple[Any, list["Future[bytes]"]]:
        with _fatal():
            argument = msgpack.encode(step)
            futures = [worker.ask("step", argument) for worker in self._ranks.workers]
            return self._runner.submit(step), futures

    def collect(self, ticket: tuple[Any, list["Future[bytes]"]]) -> list[ChunkResult]:
        own, futures = ticket
        with _fatal():
            if not self._reporter:
                return self._runner.collect(own)
            return msgpack.decode(futures[self._reporter - 1].result(), type=list[ChunkResult])

    def warm(self, shape: Bucket) -> None:
        self._ranks.call("warm", msgpack.encode(shape))

    def compilations(self) -> int:
        return super().compilations() + sum(each.last_reply.compilations for each in self._ranks.workers)

    def cpu_fallbacks(self) -> int:
        return super().cpu_fallbacks() + sum(each.last_reply.cpu_fallbacks for each in self._ranks.workers)


@contextlib.contextmanager
def _fatal() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise OutOfStepError("A step failed on this rank, so all of its replica must start again.") from error
