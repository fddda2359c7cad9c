"""The model runner, which pads a step to its bucket, runs the model on it, and samples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

import torch
from msgspec.structs import astuple
from torch import Tensor

from tgi_server.engine.step import Chunk, ChunkResult, Step
from tgi_server.layers.attention.backend import CacheLayout
from tgi_server.layers.attention.padded import PaddedRows
from tgi_server.layers.decoder import Head
from tgi_server.layers.lora import LoRAMapping
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.lora.peft_format import LoRAWeights
from tgi_server.model.parallel.partition import RankPartition
from tgi_server.planner.buckets import Bucket
from tgi_server.protocol.messages import StepKind
from tgi_server.worker import lora
from tgi_server.worker.block_copier import BlockMover
from tgi_server.worker.block_placement import BlockPlacement
from tgi_server.worker.features import FeatureLayout
from tgi_server.worker.forward import FallbackForward, ModelForward, PagedForward
from tgi_server.worker.input_batch import InputBatchFormat
from tgi_server.worker.outputs import read_results
from tgi_server.worker.sampling.rows import HIDDEN_ROW
from tgi_server.worker.sampling.sampler import Sampler
from tgi_server.worker.state import allocate_state, overwrite
from tgi_server.worker.vision.encoder import VisionEncoder, open_vision_encoder

# Runs the decoder layers in the runner's place. It is given a function from a layer's index to that
# layer's attention, and returns the last layer's output.
RunLayers = Callable[[Callable[[int], Callable[..., Tensor]]], Tensor]


@dataclass
class StepOutput:
    """A submitted step's results, which are still on the device."""

    step: Step
    report: Tensor
    prompt_reports: list[Tensor]


class ModelRunner:
    """Owns one rank's model and its `State`. Every feature reaches it as data in the step."""

    def __init__(
        self,
        engine_config: EngineConfig,
        model: Any,
        partition: RankPartition,
        feature_layout: FeatureLayout | None = None,
    ) -> None:
        """`model` is the stock model, with this rank's weights loaded."""
        config, _, structure, device, plan = engine_config
        self._device = device
        self._partition = partition
        attention = None if plan.model.uses_fallback else device.make_attention(plan.limits)
        padded_rows = PaddedRows(plan.limits)
        cache_layout: CacheLayout = attention or padded_rows
        is_first_stage = partition.holds(structure.embedding_name)
        self.state = state = allocate_state(
            plan,
            cache_layout,
            device,
            is_first_stage=is_first_stage,
            features=feature_layout.store if feature_layout else None,
        )
        device.register_state(state.tensors())
        self.placements = [
            BlockPlacement(group, plan.limits, BlockMover(state, group, plan.limits, device).copy)
            for group in plan.model.cache_groups
        ]
        self._format = InputBatchFormat(plan, cache_layout, self.placements, feature_layout)

        self.lora_mapping: LoRAMapping | None = None
        if state.lora_slots is not None and state.head_lora_slots is not None:
            self.lora_mapping = LoRAMapping(state.lora_slots, state.head_lora_slots)
            lora.add_lora_layers(model, state.lora_weights, self.lora_mapping, structure.lm_head_name)
            self.load_adapter(0, {})  # so that whatever a load compiles is not left to a request

        self.forward: ModelForward
        if attention is None:
            self.forward = FallbackForward(model, structure, padded_rows, self._format, state)
        else:
            parts, groups = partition.take_apart(model, structure), plan.model.cache_groups
            self.forward = PagedForward(parts, attention, groups, self._format, state, device, feature_layout)
        self.vision_encoder: VisionEncoder | None = None
        if state.image_embeddings is not None:
            self.vision_encoder = open_vision_encoder(engine_config, state.image_embeddings, partition)

        self._save_hidden_compiled = device.compile(self._save_hidden)
        self._run = {kind: device.capture(self._run_model, kind) for kind in get_args(StepKind)}
        self._run_head = device.accelerate_head(
            Head(self.forward.head, state.hidden.shape[1], len(state.sampling_rows))
        )
        self._head = device.capture(device.compile(self._apply_head), "sample")
        sizes = (bucket.tokens for bucket in plan.buckets.sample)
        self._row_indices = {size: device.upload_ints(range(size), size) for size in sizes}
        self._sampler = Sampler(state, device, config.sampling)
        self._last_output: StepOutput | None = None

    @torch.inference_mode()
    def submit(self, step: Step, run_layers: RunLayers | None = None) -> StepOutput:
        """Starts a step. With `run_layers`, nothing of the forward pass is compiled or captured."""
        if self.vision_encoder is not None:
            # Inference mode is kept for the device's work, and much of this is the host's.
            with torch.inference_mode(False), torch.no_grad():
                self.vision_encoder.write_embeddings(step)
        is_finite = self._forward_pass(step, run_layers)
        for chunk in step.chunks:
            if chunk.history is not None:
                self._sampler.start_slot(chunk.slot, chunk.history)
        report = is_finite if step.sample_rows else self._device.keep(is_finite)
        self._last_output = output = StepOutput(step, report, [])
        if not step.defers_sampling:
            self.sample(step)
        return output

    @torch.inference_mode()
    def sample(self, step: Step) -> None:
        """Samples the new tokens of the last step, and scores its prompts."""
        assert self._last_output is not None
        if step.sample_rows:
            sampled = [chunk for chunk in step.chunks if chunk.sampling]
            self._last_output.report = self._sampler.sample(self._logits(step.sample_rows), sampled)
        if step.score_rows:
            self._last_output.prompt_reports = self._score_prompts(step)

    def collect(self, output: StepOutput) -> list[ChunkResult]:
        prompt_reports = [report.tolist() for report in output.prompt_reports]
        return read_results(output.step, output.report.tolist(), prompt_reports, len(self.state.is_finite))

    @torch.inference_mode()
    def warm_up(self, bucket: Bucket) -> None:
        if bucket.kind == "sample":
            self._sampler.warm_up(partial(self._logits, bucket.tokens))
        else:
            self._device.keep(self._forward_pass(Step(bucket=bucket, chunks=(), sample_rows=0))).tolist()
        self._device.synchronize()

    def load_adapter(self, slot: int, factors: Mapping[str, LoRAWeights]) -> None:
        lora.load_slot(slot, factors, self.state.lora_weights, self._partition, self._device)

    def _forward_pass(self, step: Step, run_layers: RunLayers | None = None) -> Tensor:
        """Leaves the hidden states in the state, and returns which tokens' are finite."""
        bucket, upload = step.bucket, self._device.upload(self._format.pack(step))
        if run_layers is None:
            return self._run[bucket.kind](upload, *astuple(bucket))
        assert isinstance(self.forward, PagedForward)
        inputs = self.forward.begin(bucket, upload)
        return self._save_hidden(run_layers(partial(self.forward.attention_of, inputs)))

    def _run_model(self, upload: Tensor, *bucket_fields: Any) -> Tensor:
        """Takes the bucket as scalars, on which a graph cache can key."""
        return self._save_hidden_compiled(self.forward.run(Bucket(*bucket_fields), upload))

    def _save_hidden(self, hidden: Tensor) -> Tensor:
        overwrite(self.state.hidden, rows := hidden.squeeze(0))
        overwrite(self.state.is_finite, is_finite := rows.float().sum(-1).isfinite().float())
        return is_finite

    def _logits(self, num_rows: int) -> Tensor:
        return self._head(self._row_indices[num_rows])

    def _apply_head(self, indices: Tensor) -> Tensor:
        """Applies the head only to the hidden states that these sampling rows name."""
        tokens = self.state.sampling_rows[:, HIDDEN_ROW].index_select(0, indices).long()
        if (mapping := self.lora_mapping) is not None:
            overwrite(mapping.head_slots, mapping.token_slots.index_select(0, tokens))
        return self._run_head(self.state.hidden.index_select(0, tokens)[None]).float()

    def _score_prompts(self, step: Step) -> list[Tensor]:
        rows = [
            row for pair in zip(step.chunks, step.first_rows(), strict=True) for row in _score_rows(*pair)
        ]
        targets = [token_id for chunk in step.chunks for token_id in chunk.score_ids]
        with_top = any(chunk.top_n_tokens for chunk in step.chunks if chunk.score_ids)
        reports = []
        for start in range(0, len(rows), step.score_rows):
            part = slice(start, start + step.score_rows)
            self._sampler.load_rows(rows[part])
            reports.append(self._sampler.score(self._logits(step.score_rows), targets[part], with_top))
        return reports


def _score_rows(chunk: Chunk, first_row: int) -> range:
    """Returns the rows whose hidden states score a chunk's prompt tokens: each is the token before."""
    start = first_row + chunk.score_start - 1 - chunk.start
    return range(start, start + len(chunk.score_ids))
