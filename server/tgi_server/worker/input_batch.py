"""A step's inputs, which go to the device as one array and are read there as named views.

Integers travel as float32, which is exact below 2**24.
"""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.engine.step import NO_LORA_SLOT, PLACEHOLDER, Step, join_drafts
from tgi_server.layers.attention.backend import AttentionMetadata, CacheLayout
from tgi_server.layers.attention.token_layout import TokenLayout, flat_block_table, padded
from tgi_server.layers.recurrent.metadata import StateLayout, StateMetadata
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import Plan
from tgi_server.worker.block_placement import BlockPlacement
from tgi_server.worker.features import FeatureLayout
from tgi_server.worker.sampling.rows import SamplingRows
from tgi_server.worker.state import State, overwrite
from tgi_server.worker.vision.positions import AXES, grid_positions


class InputBatch(NamedTuple):
    """The device tensors of one step, padded to its bucket. A field is None where its feature is off."""

    token_ids: Tensor  # [tokens], with placeholders replaced by the tokens that were sampled for them
    positions: Tensor  # [tokens]
    rope_positions: Tensor  # what the model is given: those, or [3, tokens] with M-RoPE
    attention: dict[int, AttentionMetadata]  # by layer group
    recurrent: StateMetadata  # empty unless the model has recurrent layers
    sampling_rows: Tensor  # [sampled rows and one of padding, width]
    lora_slots: Tensor | None  # [tokens]: the slot of each token's adapter
    is_image: Tensor | None  # [tokens]: 1 where the token's embedding comes from an image
    image_embeddings: Tensor | None  # [tokens, hidden_size], and as much again for each deepstack layer
    stage_input: Tensor | None  # [tokens, hidden_size], from the previous pipeline stage
    feature_rows: Tensor | None  # [tokens]: where each token's feature for a draft head goes
    features: Tensor | None  # [tokens, hidden_size]: those that a draft head reads

    def save(self, state: State) -> None:
        """Copies into the state what the LoRA layers, the head and the sampler read from there."""
        saved_rows = torch.arange(len(state.sampling_rows), device=self.sampling_rows.device)
        # The sampler's bucket may have more rows than this step's. Those repeat the row of padding.
        sources = saved_rows.clamp(max=len(self.sampling_rows) - 1)
        overwrite(state.sampling_rows, self.sampling_rows.index_select(0, sources))
        if state.lora_slots is not None and self.lora_slots is not None:
            overwrite(state.lora_slots, self.lora_slots)
        if state.feature_rows is not None and self.feature_rows is not None:
            overwrite(state.feature_rows, self.feature_rows)


class InputBatchFormat:
    """Declares the fields of the upload once, for `pack` on the host and for `unpack` on the device."""

    def __init__(
        self,
        plan: Plan,
        cache_layout: CacheLayout,
        placements: Sequence[BlockPlacement],
        feature_layout: FeatureLayout | None = None,
    ) -> None:
        self._feature_layout = feature_layout
        self._placements = placements
        self._cache_layout = cache_layout
        # A pipeline stage may have no layer of some group.
        self._groups = {index: group for index, group in enumerate(plan.model.cache_groups) if group.layers}
        self._states = [StateLayout(plan.model.states, plan.limits.num_states)] if plan.model.states else []
        self._token_fields = ["token_ids", "positions", "slots"]
        self._token_fields += ["lora_slots"] if plan.model.adapters.slots else []
        self._token_fields += ["is_image"] if plan.model.vision else []
        self._token_fields += AXES if plan.model.vision and plan.model.vision.has_grid_positions else []
        self._token_fields += feature_layout.fields if feature_layout else []
        self._sampling = SamplingRows(plan.model.vocab_size, spare_slot=plan.limits.max_batch_size)
        self._max_sampled_rows = plan.buckets.sample[-1].tokens

    def pack(self, step: Step) -> NDArray[np.float32]:
        """Returns a step's upload. It may move blocks in the cache, so the step must be the next to run."""
        ends = accumulate(len(chunk.token_ids) for chunk in step.chunks)
        last_rows = [end - 1 for chunk, end in zip(step.chunks, ends, strict=True) if chunk.sampling]
        num_rows = min(step.bucket.tokens, self._max_sampled_rows) + 1
        rows = self._sampling.pack(num_rows, last_rows, [chunk for chunk in step.chunks if chunk.sampling])
        step = replace(step, chunks=tuple(join_drafts(step.chunks)))
        bucket, chunks, layout = step.bucket, step.chunks, TokenLayout.of(step.chunks)
        sections: list[Mapping[str, NDArray[Any]]] = [self._token_arrays(step, layout)]
        for index, group in self._groups.items():
            places = self._placements[index].place(bucket, layout, flat_block_table(chunks, index))
            sections.append(self._cache_layout.build_metadata(bucket, group, layout, places))
        sections += [each.build(bucket, chunks) for each in self._states]
        sizes = self._section_sizes(bucket)
        arrays = [section[name] for section, fields in zip(sections, sizes, strict=True) for name in fields]
        return np.concatenate([*arrays, rows.ravel()], dtype=np.float32)

    def unpack(self, bucket: Bucket, upload: Tensor, state: State) -> InputBatch:
        sizes = self._section_sizes(bucket)
        integers = upload[: sum([size for fields in sizes for size in fields.values()])].int()
        sections: list[dict[str, Tensor]] = []
        offset = 0
        for fields in sizes:
            sections.append({})
            for name, size in fields.items():
                sections[-1][name] = integers[offset : offset + size]
                offset += size
        tokens, images, stage_input = sections[0], state.image_embeddings, state.stage_input
        sampled = state.last_tokens.index_select(0, tokens["slots"])
        feature_rows, features = (
            self._feature_layout.unpack(tokens, state.hidden.dtype) if self._feature_layout else (None, None)
        )
        return InputBatch(
            token_ids=torch.where(tokens["token_ids"] == PLACEHOLDER, sampled, tokens["token_ids"]),
            positions=tokens["positions"],
            rope_positions=torch.stack([tokens[axis] for axis in AXES])
            if AXES[0] in tokens
            else tokens["positions"],
            attention={group: sections[1 + index] for index, group in enumerate(self._groups)},
            recurrent=sections[-1] if self._states else {},
            sampling_rows=upload[offset:].view(-1, state.sampling_rows.shape[1]),
            lora_slots=tokens.get("lora_slots"),
            is_image=tokens.get("is_image"),
            image_embeddings=None if images is None else images[: bucket.tokens],
            stage_input=None if stage_input is None else stage_input[: bucket.tokens],
            feature_rows=feature_rows,
            features=features,
        )

    def _section_sizes(self, bucket: Bucket) -> list[dict[str, int]]:
        """Returns the lengths of the integer fields: those by token, by layer group, and of the states."""
        by_token = {name: bucket.tokens for name in self._token_fields}  # noqa: C420 (dynamo traces this)
        return [
            by_token,
            *[self._cache_layout.metadata_sizes(bucket, each) for each in self._groups.values()],
            *[each.sizes(bucket) for each in self._states],
        ]

    def _token_arrays(self, step: Step, layout: TokenLayout) -> dict[str, NDArray[np.int32]]:
        chunks, size = step.chunks, step.bucket.tokens
        arrays = {
            "token_ids": padded([token_id for chunk in chunks for token_id in chunk.token_ids], size, 0),
            "positions": padded(layout.positions, size, 0),
            "slots": padded(np.array([chunk.slot for chunk in chunks], np.int32)[layout.owners], size, 0),
        }
        if "lora_slots" in self._token_fields:
            slots = np.array([chunk.lora_slot for chunk in chunks], np.int32)
            arrays["lora_slots"] = padded(slots[layout.owners], size, NO_LORA_SLOT)
        if "is_image" in self._token_fields:
            arrays["is_image"] = np.zeros(size, np.int32)
            for chunk, first_row in zip(chunks, step.first_rows(), strict=True):
                for part in chunk.images:
                    arrays["is_image"][first_row + np.array(part.offsets)] = 1
        if AXES[0] in self._token_fields:
            arrays |= zip(AXES, grid_positions(step, arrays["positions"]), strict=True)
        return arrays | self._feature_layout.pack(chunks, size) if self._feature_layout else arrays
