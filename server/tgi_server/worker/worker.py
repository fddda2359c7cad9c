"""The worker: one rank's device, its part of the model, and its exchanges with the neighbouring stages."""

import contextlib
import logging
from functools import partial

import torch
from msgspec.structs import replace

from tgi_server.config.parallel import SINGLE_RANK, RankInfo
from tgi_server.engine.step import BlockCopies, BlockIds, ChunkResult, Step
from tgi_server.model.draft.checkpoint import draft_errors
from tgi_server.model.draft.heads import Eagle3Layer
from tgi_server.model.draft.loading import DraftPartition, draft_engine_config
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.loading import load_weights
from tgi_server.model.lora.peft_format import read_lora
from tgi_server.model.parallel.partition import RankPartition
from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.pooling import PoolingTask
from tgi_server.training.passes import ServedModel
from tgi_server.training.trainer import Trainer, TrainingCommand
from tgi_server.utils.memory import format_bytes
from tgi_server.worker.block_copier import BlockTransfer, block_transfers
from tgi_server.worker.features import FeatureLayout, feature_layouts
from tgi_server.worker.forward import PagedForward
from tgi_server.worker.model_runner import ModelRunner, StepOutput
from tgi_server.worker.pooling.runner import PoolingRunner
from tgi_server.worker.precompile import precompile_schedule
from tgi_server.worker.profiling import StepProfiler
from tgi_server.worker.vision.encoder import VisionEncoder

logger = logging.getLogger(__name__)


class Worker:
    """Runs steps on one device. The executor calls the same methods on every rank of a replica."""

    runner: ModelRunner  # set by `load_model`, like the next
    trainer: Trainer  # only with --fine-tuning

    def __init__(self, engine_config: EngineConfig, rank_info: RankInfo = SINGLE_RANK) -> None:
        self.engine_config = engine_config
        self.rank_info = rank_info
        self.device = engine_config.device
        self.draft_runner: ModelRunner | None = None
        self.vision_encoder: VisionEncoder | None = None
        self.pooling_runners: dict[PoolingTask, PoolingRunner] = {}
        self._is_last_stage = rank_info.pipeline_rank == rank_info.parallel.pipeline - 1
        self._precompile: dict[Bucket, list[Bucket]] = {}
        self._profiler: StepProfiler | None = None
        self._transfers: list[BlockTransfer] = []  # by pool, like the next
        self._host_tier: list[torch.Tensor] = []

    def load_model(self) -> None:
        """Loads this rank's weights, and allocates the KV cache and the rest of the state."""
        _, checkpoint, _, device, plan = self.engine_config
        logger.info("Loading the weights.")
        if plan.generates:
            self._load_generator()
        for model, pooling_plan in zip(checkpoint.pooling_models, plan.pooling, strict=True):
            if self.rank_info.rank == 0:
                self.pooling_runners[model.task] = PoolingRunner(model, pooling_plan, device)

    def _load_generator(self) -> None:
        (config, _, structure, device, plan), rank_info = self.engine_config, self.rank_info
        partition, peak_before = RankPartition(structure, rank_info), device.peak_memory()
        model = load_weights(self.engine_config, partition)
        if rank_info.parallel.size > 1:
            sizes = map(format_bytes, (plan.memory.weights, peak_before, device.peak_memory()))
            message = "Rank %d has loaded its %s of weights; its peak went from %s to %s."
            logging.getLogger("tgi_server.ranks").info(message, rank_info.index, *sizes)
        self.runner = ModelRunner(self.engine_config, model, partition, self._load_draft())
        self.vision_encoder = self.runner.vision_encoder
        if rank_info.parallel.prefill_replicas or plan.host_tier.bytes:
            self._transfers = block_transfers(self.runner.state, self.runner.placements, plan, device)
            for pool, transfer in enumerate(self._transfers):
                is_states = pool == len(plan.model.cache_groups) and plan.model.states
                count = plan.host_tier.states if is_states else plan.host_tier.blocks
                self._host_tier.append(device.allocate_on_host(count, transfer.block_bytes))
        if config.training.fine_tuning:
            assert isinstance(self.runner.forward, PagedForward)
            assert self.runner.lora_mapping is not None
            served = ServedModel(self.runner.forward.parts, self.runner.lora_mapping, structure.spec, device)
            self.trainer = Trainer(served, partition, rank_info.parallel.tensor)
        if device.compiles_each_bucket:
            self._precompile = precompile_schedule(plan, rank_info)
        if config.observability.prof_step and rank_info.index in config.observability.prof_ranks:
            self._profiler = StepProfiler(config.observability, device, rank_info.index)

    def _load_draft(self) -> FeatureLayout | None:
        """Loads the draft model, if there is one. For a head, returns how the target writes its features."""
        config, checkpoint, _, device, plan = self.engine_config
        if checkpoint.draft is None:
            return None
        with draft_errors(config):
            draft = draft_engine_config(self.engine_config)
            partition = DraftPartition(draft, self.rank_info, checkpoint.draft.token_ids())
            model = load_weights(draft, partition)
        layer = model.get_submodule(draft.structure.layers_name)[0]
        project = layer.project if isinstance(layer, Eagle3Layer) else None
        target_layout, own_layout = feature_layouts(plan, project, device.torch_device)
        self.draft_runner = ModelRunner(draft, model, partition, own_layout)
        return target_layout

    def submit(self, step: Step) -> StepOutput:
        """Starts a step on this rank's layers."""
        self._receive_stage_input(step.bucket)
        if not self._is_last_stage:  # only that one has the head
            chunks = tuple(replace(chunk, sampling=None, score_ids=(), history=None) for chunk in step.chunks)
            step = Step(bucket=step.bucket, chunks=chunks, sample_rows=0)
        run_layers = None
        if step.shares_training_pass:
            assert self.trainer.current_pass is not None
            run_layers = partial(self.trainer.current_pass.forward_with, step)
        with self._profiler.step(str(step.bucket)) if self._profiler else contextlib.nullcontext():
            output = self._runner_of(step).submit(step, run_layers)
        self._send_stage_output(step.bucket)
        return output

    def collect(self, output: StepOutput) -> list[ChunkResult]:
        return self._runner_of(output.step).collect(output)

    def execute(self, step: Step, returns_results: bool) -> list[ChunkResult]:
        """Runs a step on a rank other than the first."""
        output = self.submit(step)
        return self.collect(output) if returns_results else []

    def sample(self, step: Step) -> None:
        self.runner.sample(step)

    def warm_up(self, bucket: Bucket) -> None:
        if (own_share := self._precompile.pop(bucket, None)) is not None:
            with self.device.without_capture(), self.device.collectives.disabled():
                for each in own_share:
                    self._warm_runners(each)
            if self.rank_info.parallel.tensor > 1:
                # This is a barrier, after which the other ranks' buckets are in the cache.
                self.device.collectives.sum(self.device.upload_ints([0], 1).float()).tolist()
        if bucket.kind != "sample" or self._is_last_stage:
            self._warm_runners(bucket)
        if bucket.kind != "sample":  # the exchange comes last, so that all stages compile at the same time
            self._receive_stage_input(bucket)
            self._send_stage_output(bucket)

    def load_adapter(self, slot: int, files: AdapterFiles) -> None:
        linears = self.engine_config.structure.spec.linears_by_name
        self.runner.load_adapter(slot, read_lora(files, linears).layers)

    def read_blocks(self, blocks: BlockIds) -> bytes:
        widths = [transfer.block_bytes for transfer in self._transfers]
        rows = torch.empty(len(blocks[0]), sum(widths), dtype=torch.uint8)
        for transfer, ids, own in zip(self._transfers, blocks, rows.split(widths, 1), strict=True):
            transfer.save([(block, row) for row, block in enumerate(ids)], own)
        self.device.synchronize()
        return rows.numpy().tobytes()

    def write_blocks(self, blocks: BlockIds, data: bytes) -> None:
        widths = [transfer.block_bytes for transfer in self._transfers]
        rows = torch.frombuffer(bytearray(data), dtype=torch.uint8).view(len(blocks[0]), sum(widths))
        for transfer, ids, own in zip(self._transfers, blocks, rows.split(widths, 1), strict=True):
            transfer.load([(block, row) for row, block in enumerate(ids)], own)

    def copy_blocks(self, copies: BlockCopies) -> None:
        blocks = copies.blocks
        if self.runner.state.features is not None:  # they go with one layer group's blocks
            blocks += (blocks[self.engine_config.plan.model.feature_group],)
        for transfer, host, pairs in zip(self._transfers, self._host_tier, blocks, strict=True):
            (transfer.save if copies.to_host else transfer.load)(pairs, host)

    def peak_memory(self) -> int:
        return self.device.peak_memory()

    def train(self, command: TrainingCommand) -> None:
        self.trainer.run(command)

    def counters(self) -> tuple[int, int]:
        """Returns the device's compilations and CPU fallbacks so far."""
        return self.device.compilations(), self.device.cpu_fallbacks()

    def _runner_of(self, step: Step) -> ModelRunner:
        return self.draft_runner if self.draft_runner and step.is_for_draft_model else self.runner

    def _warm_runners(self, bucket: Bucket) -> None:
        for runner in filter(None, (self.runner, self.draft_runner)):
            runner.warm_up(bucket)

    def _receive_stage_input(self, bucket: Bucket) -> None:
        if self.rank_info.pipeline_rank and (buffer := self.runner.state.stage_input) is not None:
            with torch.inference_mode():
                source = self.rank_info.rank - self.rank_info.parallel.tensor
                self.device.collectives.receive(buffer[: bucket.tokens], source)

    def _send_stage_output(self, bucket: Bucket) -> None:
        if not self._is_last_stage:
            with torch.inference_mode():
                destination = self.rank_info.rank + self.rank_info.parallel.tensor
                self.device.collectives.send(self.runner.state.hidden[: bucket.tokens], destination)
