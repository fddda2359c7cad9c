"""One rank's part of the stock model: its pipeline stage's layers, sliced for tensor parallelism."""

import copy
import math
from typing import Any

import torch
from msgspec.structs import replace
from torch import nn

from tgi_patches.experts import FusedMoE
from tgi_server.config.parallel import SINGLE_RANK, RankInfo
from tgi_server.layers.linear import frozen
from tgi_server.layers.tensor_parallel import (
    ParallelLMHead,
    ParallelRMSNorm,
    RowParallel,
    VocabParallelEmbedding,
)
from tgi_server.model.parallel.tensor_plan import EXPERT_NUMBER, local_heads, plan_tensor_parallel
from tgi_server.model.partition import ModelPartition, TensorSlice
from tgi_server.model.parts import ModelParts
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.memory import adapter_parameters
from tgi_server.planner.specs import LinearSpec, ModelSpec, StateSpec
from tgi_server.protocol.errors import ConfigError


def stage_layers(count: int, rank_info: RankInfo) -> range:
    """Returns a rank's decoder layers. The last stage has the head as well, so it gets the fewest."""
    stage, stages = rank_info.pipeline_rank, rank_info.parallel.pipeline
    return range(ceil_div(count * stage, stages), ceil_div(count * (stage + 1), stages))


def draft_rank(draft: ModelStructure, rank_info: RankInfo) -> RankInfo:
    """Returns the rank as a draft model sees it. One that cannot be split is whole on every rank."""
    layout = rank_info.parallel
    layout = replace(layout, splits_experts=layout.splits_experts and draft.spec.experts >= layout.tensor)
    try:
        plan_tensor_parallel(draft, rank_info := replace(rank_info, parallel=layout))
    except ConfigError:
        return SINGLE_RANK
    return rank_info


class RankPartition(ModelPartition):
    def __init__(self, structure: ModelStructure, rank_info: RankInfo) -> None:
        parallel, count = rank_info.parallel, structure.spec.layers
        if parallel.pipeline > count:
            raise ConfigError(
                f"--pipeline-parallel-size {parallel.pipeline} exceeds the model's layers: give 1 to {count}."
            )
        if parallel.pipeline > 1 and (structure.spec.shares_kv or structure.needs_token_ids):
            needed = "earlier layers' keys and values" if structure.spec.shares_kv else "the token ids"
            raise ConfigError(
                f"--pipeline-parallel-size cannot be honoured: this model's layers read {needed}, and a "
                "stage receives only hidden states. Use --num-shard."
            )
        self.layers = stage_layers(count, rank_info)
        self._structure = structure
        self._rank_info = rank_info
        self._sharding = plan_tensor_parallel(structure, rank_info)
        others = [f"{structure.layers_name}.{index}" for index in range(count) if index not in self.layers]
        self._absent_layers = others
        self._absent = (
            *(f"{name}." for name in others),
            *[f"{structure.embedding_name}."] * (rank_info.pipeline_rank > 0),
            *[f"{structure.lm_head_name}."] * (rank_info.pipeline_rank < parallel.pipeline - 1),
        )

    def holds(self, name: str) -> bool:
        experts = self._sharding.experts
        if experts and (number := EXPERT_NUMBER.search(f"{name}.")) and int(number[1]) not in experts:
            return False
        return not f"{name}.".startswith(self._absent)

    def tensor_slice(self, name: str) -> TensorSlice | None:
        return self._sharding.slices.get(name)

    def spec(self) -> ModelSpec:
        """Returns the spec of this rank's part, from which its memory is planned."""
        whole, shards = self._structure.spec, self._rank_info.parallel.tensor
        linears = {each.name: self._cut_linear(each) for each in whole.linears if self.holds(each.name)}
        weights, groups = {f"{name}.weight" for name in linears}, []
        for group in whole.cache_groups:
            heads, kv_heads = local_heads(group, shards)
            # A group stays even if this stage has none of its layers, so that all ranks number them alike.
            layers = tuple(index - self.layers.start for index in group.layers if index in self.layers)
            groups.append(replace(group, layers=layers, heads=heads, kv_heads=kv_heads))
        joined = (names for names in self._structure.linear_groups if names[0] in linears)
        part = replace(
            whole,
            widest_activation=max(
                sum(linears[name].outputs for name in names) for names in joined if linears[names[0]].in_layer
            ),
            linear_parameters=sum(linear.outputs * linear.inputs for linear in linears.values()),
            other_parameters=sum(
                math.prod(self.cut_shape(name, shape))
                for name, shape in self._structure.parameters.items()
                if name not in weights and self.holds(name)
            ),
            cache_groups=tuple(groups),
            linears=tuple(linears.values()),
            states=self._states(),
        )
        if whole.draft is not None:
            draft = RankPartition(self._structure.draft, draft_rank(self._structure.draft, self._rank_info))
            part = replace(part, draft=replace(whole.draft, model=draft.spec()))
        remote = adapter_parameters(whole) - adapter_parameters(part)
        return replace(part, adapters=replace(whole.adapters, remote_parameters=remote))

    def _states(self) -> tuple[StateSpec, ...]:
        """Returns the recurrent states, of which the rank has those of its own heads."""
        structure, sizes = self._structure, {}
        for name in self._sharding.mixer_sizes:
            mixer, layer = structure.mixers[name], structure.layer_of(name)
            sizes[layer, "convolution"] = self._sharding.slices[f"{name}.{mixer.convolution}"].size
            sizes[layer, "scan"] = mixer.state_sizes[-1] // self._rank_info.parallel.tensor
        return tuple(
            state.with_split_size(sizes.get((state.layer, state.kind), state.split_size))
            for state in structure.spec.states
        )

    def cut_shape(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        tensor_slice = self.tensor_slice(name)
        return (
            shape
            if tensor_slice is None
            else (*shape[: tensor_slice.axis], tensor_slice.size, *shape[tensor_slice.axis + 1 :])
        )

    def strip(self, model: Any) -> None:
        structure = self._structure
        for name in self._absent_layers:
            layer = model.get_submodule(name)
            layer._modules.clear()
            layer._parameters.clear()
        if not self.holds(structure.embedding_name):
            model.get_submodule(structure.embedding_name).weight = frozen(torch.zeros(0))
        if not self.holds(structure.lm_head_name):
            model.set_submodule(structure.lm_head_name, nn.Identity())
        for name in filter(self.holds, self._sharding.row_parallel_layers):
            if self._rank_info.tensor_rank:  # the all-reduce must add the bias only once
                model.get_submodule(name).bias = None
        for name, group in self._sharding.attentions.items():
            if self.holds(name):
                _set_heads(
                    model.get_submodule(name),
                    *local_heads(group, self._rank_info.parallel.tensor),
                    group.head_dim,
                )
                if group.has_alibi:
                    attention, info = model.get_submodule(name), self._rank_info
                    attention.alibi_slopes = attention.alibi_slopes.chunk(info.parallel.tensor)[
                        info.tensor_rank
                    ]
        for name, sizes in self._sharding.mixer_sizes.items():
            vars(model.get_submodule(name)).update(sizes)
        if self._sharding.experts:
            for experts in _expert_blocks(model).values():
                experts.keep(self._sharding.experts)

    def take_apart(self, model: Any, structure: ModelStructure) -> ModelParts:
        shard, shards = self._rank_info.tensor_rank, self._rank_info.parallel.tensor
        for name in filter(self.holds, self._sharding.parallel_norms):
            model.set_submodule(name, ParallelRMSNorm(model.get_submodule(name), shards))
        summed = [_summed_at(model, name) for name in self._sharding.row_parallel_layers if self.holds(name)]
        for name in dict.fromkeys([*summed, *(_expert_blocks(model) if self._sharding.experts else ())]):
            model.set_submodule(name, RowParallel(model.get_submodule(name)))
        if shards > 1 and self.holds(name := structure.embedding_name):
            size = structure.parameters[f"{name}.weight"][0]
            model.set_submodule(name, VocabParallelEmbedding(model.get_submodule(name), size, shard, shards))
        if shards > 1 and self.holds(name := structure.lm_head_name):
            model.set_submodule(
                name, ParallelLMHead(model.get_submodule(name), structure.spec.vocab_size, shards)
            )
        return ModelParts(model, structure, slice(self.layers.start, self.layers.stop))

    def _cut_linear(self, linear: LinearSpec) -> LinearSpec:
        outputs, inputs = self.cut_shape(f"{linear.name}.weight", (linear.outputs, linear.inputs))
        return replace(linear, outputs=outputs, inputs=inputs)


def _expert_blocks(model: Any) -> dict[str, FusedMoE]:
    return {name: module for name, module in model.named_modules() if isinstance(module, FusedMoE)}


def _summed_at(model: Any, name: str) -> str:
    """Returns the module to all-reduce. All ranks route alike, so one sum serves all of a block's experts."""
    block, found, _ = name.partition(".experts.")
    is_mixed_there = found and type(model.get_submodule(f"{block}.experts")) is not nn.ModuleList
    return f"{block}.experts" if is_mixed_there else name


def _set_heads(attention: Any, heads: int, kv_heads: int, head_dim: int) -> None:
    """Updates the head counts that some families read, where most take them from a tensor's size."""
    counts = {
        "num_heads": heads,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "split_size": heads * head_dim,
    }
    vars(attention).update({name: count for name, count in counts.items() if name in vars(attention)})
    if hasattr(attention, "config"):
        attention.config = copy.copy(attention.config)
        attention.config.num_attention_heads, attention.config.num_key_value_heads = heads, kv_heads
