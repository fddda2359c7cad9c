"""The executor, which runs each of the engine's calls on every worker of a replica."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Concatenate, NamedTuple, ParamSpec, TypeVar

from tgi_server.engine.interfaces import EncoderBudget, Executor
from tgi_server.engine.step import (
    BlockCopies,
    BlockIds,
    ChunkResult,
    PoolingResult,
    PoolingStep,
    Step,
    TrainingUnit,
)
from tgi_server.executor.rank_rpc import RemoteWorker
from tgi_server.model.identity import identify_model
from tgi_server.model.lora.base_weights import read_checked_adapter
from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import ImageTokens
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.protocol.training import JobFolder, Progress
from tgi_server.training.job import Job, initial_adapter
from tgi_server.training.trainer import Release, TrainingCommand
from tgi_server.worker.model_runner import StepOutput
from tgi_server.worker.vision.cache import ImageKey
from tgi_server.worker.worker import Worker

P = ParamSpec("P")
ResultT = TypeVar("ResultT")


class RanksOutOfSyncError(BaseException):
    """A step or a training unit failed on one of several ranks, while the others are still inside it.

    It is not an Exception, so that the engine does not retry the step.
    """


class _Handle(NamedTuple):
    local: StepOutput
    remote: "list[Future[list[ChunkResult]]]"


class ReplicaExecutor(Executor):
    """The first rank's worker is in this process. Any others are in processes here or on Ray nodes."""

    def __init__(self, worker: Worker, remote_workers: Sequence[RemoteWorker] = ()) -> None:
        self.worker = worker
        self.steps_in_flight = worker.device.steps_in_flight
        self.compiles_each_bucket = worker.device.compiles_each_bucket
        self.encoder_budget: EncoderBudget | None = worker.vision_encoder
        self._remote_workers = remote_workers
        # Every rank of the last stage samples the same tokens, and the first of them returns the results.
        layout = worker.rank_info.parallel
        self._output_rank = layout.replica_size - layout.tensor
        self._identity: ModelIdentity | None = None
        self._job_folder: JobFolder | None = None
        self._job_units: Iterator[TrainingUnit] = iter(())
        self.collective_rpc(Worker.counters)  # each reply carries the rank's counters so far

    def collective_rpc(
        self, method: Callable[Concatenate[Worker, P], ResultT], *args: P.args, **kwargs: P.kwargs
    ) -> list[ResultT]:
        """Calls a method of `Worker` on every rank, and returns the results in rank order."""
        futures = [remote.call(method, *args, **kwargs) for remote in self._remote_workers]
        return [getattr(self.worker, method.__name__)(*args), *(future.result() for future in futures)]

    def submit(self, step: Step) -> _Handle:
        with self._fatal_on_several_ranks(is_training=step.shares_training_pass):
            ranks = enumerate(self._remote_workers, 1)
            futures = [remote.call(Worker.execute, step, rank == self._output_rank) for rank, remote in ranks]
            return _Handle(self.worker.submit(step), futures)

    def sample(self, step: Step) -> None:
        with self._fatal_on_several_ranks():
            for remote in self._remote_workers:
                remote.call(Worker.sample, step)
            self.worker.sample(step)

    def collect(self, handle: _Handle) -> list[ChunkResult]:
        with self._fatal_on_several_ranks():
            if self._output_rank:
                return handle.remote[self._output_rank - 1].result()
            return self.worker.collect(handle.local)

    def pool(self, step: PoolingStep) -> PoolingResult:
        return self.worker.pooling_runners[step.task].run(step)

    def warm_up(self, bucket: Bucket) -> None:
        self.collective_rpc(Worker.warm_up, bucket)

    def compilations(self) -> int:
        return self.worker.device.compilations() + sum(each.compilations for each in self._remote_workers)

    def cpu_fallbacks(self) -> int:
        return self.worker.device.cpu_fallbacks() + sum(each.cpu_fallbacks for each in self._remote_workers)

    def load_adapter(self, slot: int, files: AdapterFiles) -> None:
        self.collective_rpc(Worker.load_adapter, slot, files)

    def read_blocks(self, blocks: BlockIds) -> list[bytes]:
        return self.collective_rpc(Worker.read_blocks, blocks)

    def write_blocks(self, blocks: BlockIds, parts: Sequence[bytes]) -> None:
        pairs = zip(self._remote_workers, parts[1:], strict=True)
        futures = [remote.call(Worker.write_blocks, blocks, part) for remote, part in pairs]
        self.worker.write_blocks(blocks, parts[0])
        for future in futures:
            future.result()

    def copy_blocks(self, copies: BlockCopies) -> None:
        with self._fatal_on_several_ranks():
            for remote in self._remote_workers:  # waiting for them would empty a pipeline
                remote.call(Worker.copy_blocks, copies)
            self.worker.copy_blocks(copies)

    def set_job(self, job: Job | None) -> TrainingUnit | None:
        self._train_on_all_ranks(Release())
        self._job_folder, self._job_units = (job.folder, job.units()) if job else (None, iter(()))
        return next(self._job_units, None)

    def run_training_unit(self) -> TrainingUnit | None:
        return next(self._job_units, None)

    def check_adapter(self, files: AdapterFiles) -> int:
        config, checkpoint, structure, _, _ = self.worker.engine_config
        return read_checked_adapter(config, checkpoint, structure, files).rank

    def read_image(self, data: bytes, tenant: str) -> ImageTokens:
        if self.worker.vision_encoder is None:
            raise ValidationError(self.worker.engine_config.checkpoint.image_refusal)
        return self.worker.vision_encoder.images.read(ImageKey(data, tenant)).tokens

    def model_identity(self) -> ModelIdentity:
        # It reads all the weights, and most engines are never asked for it.
        self._identity = self._identity or identify_model(self.worker.engine_config)
        return self._identity

    def check_job(self, folder: JobFolder) -> None:
        config, _, structure, _, _ = self.worker.engine_config
        initial_adapter(folder, folder.read_task(), structure.spec, config.model.model_id)

    def open_job(self, folder: JobFolder, report: Callable[[Progress], None]) -> Job:
        model_id = self.worker.engine_config.config.model.model_id
        return Job(folder, model_id, self.worker.trainer, self._train_on_all_ranks, report)

    def _train_on_all_ranks(self, command: TrainingCommand) -> None:
        with self._fatal_on_several_ranks(is_training=True):
            self.collective_rpc(Worker.train, command)

    @contextlib.contextmanager
    def _fatal_on_several_ranks(self, *, is_training: bool = False) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._remote_workers:
                raise
            if is_training and self._job_folder is not None:
                self._job_folder.add_rank_failure(error)
            work = "Fine-tuning" if is_training else "A step"
            raise RanksOutOfSyncError(f"{work} failed on this rank, so its replica must restart.") from error
