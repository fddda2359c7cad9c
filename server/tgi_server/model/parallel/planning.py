"""Plans a replica of several ranks. Each has its own part of the model, and the tightest limits apply."""

from collections.abc import Iterator
from typing import Any

import torch
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.layers.linear import frozen, is_transposed, linear_sizes
from tgi_server.model.building import weightless_model
from tgi_server.model.expert_sample import ExpertSample
from tgi_server.model.files.repository import first_line
from tgi_server.model.parallel.partition import RankPartition, stage_layers
from tgi_server.model.parallel.tensor_plan import local_heads, splits_evenly
from tgi_server.model.parts import call_layer
from tgi_server.model.recurrent_layers import StateRecorder
from tgi_server.model.structure import ModelStructure
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.planner.host_tier import plan_host_tier
from tgi_server.planner.limits import Limits
from tgi_server.planner.memory import plan_memory
from tgi_server.planner.planner import Plan, RankPlan, make_plan, plan_limits
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.protocol.errors import ConfigError


def rank_specs(structure: ModelStructure, layout: ParallelLayout, exact_rank: int = 0) -> Iterator[ModelSpec]:
    """Yields the spec of each rank's part of the model, for one replica.

    Where tensor-parallel ranks have parts of one size, the first stands for all, though their experts differ.
    Only `exact_rank` always gets its own.
    """
    is_even, spec = splits_evenly(structure, layout), structure.spec
    for each in layout.rank_infos(0):
        if layout.replica_size > 1 and (each.rank == exact_rank or not (is_even and each.tensor_rank)):
            spec = RankPartition(structure, each).spec()
        yield spec


def plan_ranks(config: Config, structure: ModelStructure, device: DeviceSpec, rank_info: RankInfo) -> Plan:
    """Returns this rank's plan, on the assumption that every rank's device has as much memory as its own."""
    layout = rank_info.parallel
    specs = list(rank_specs(structure, layout, rank_info.rank))
    spec = min(dict.fromkeys(specs), key=lambda each: cache_capacity(plan_limits(config, each, device)))
    tightest = make_plan(config, spec, device)
    stages = (stage_layers(structure.spec.layers, each) for each in layout.rank_infos(0))
    ranks = tuple(
        RankPlan(layers.start, layers.stop - 1, plan_memory(tightest.limits, spec, device))
        for layers, spec in zip(stages, specs, strict=True)
    )
    return replace(
        tightest,
        model=specs[rank_info.rank],
        memory=ranks[rank_info.rank].memory,
        parallel=layout,
        ranks=ranks,
        host_tier=plan_host_tier(config.cache.kv_offload_size, tightest.limits, specs, device),
    )


def cache_capacity(limits: Limits) -> tuple[int, int]:
    """Returns a key that sorts the limits with the smallest KV cache first."""
    return limits.num_kv_blocks, limits.max_batch_total_tokens


def check_tensor_parallel(
    model_config: Any, config: Config, structure: ModelStructure, layout: ParallelLayout
) -> None:
    """Runs one tensor-parallel rank without weights, and refuses a family that does not split correctly.

    A family may derive its number of heads in a way that the partition does not know.
    """
    expected_heads = {local_heads(group.expanded(), layout.tensor) for group in structure.spec.cache_groups}

    def attend(query: torch.Tensor, key: torch.Tensor, *_: Any) -> torch.Tensor:
        if (query.shape[1], key.shape[1]) not in expected_heads:
            raise ValueError(f"a rank has {query.shape[1]} heads")
        return query

    model = weightless_model(model_config, config.model.trust_remote_code, sample=ExpertSample())
    present = linear_sizes(model)
    spec = replace(
        structure.spec, linears=tuple(each for each in structure.spec.linears if each.name in present)
    )
    partition = RankPartition(structure._replace(spec=spec), RankInfo(replace(layout, pipeline=1)))
    try:
        with torch.device("meta"), torch.no_grad(), autocast_on_meta():
            _cut_parameters(model, partition)
            partition.strip(model)
            parts, token_ids = partition.take_apart(model, structure), torch.zeros(3, dtype=torch.long)
            hidden, calls = parts.embed(token_ids, token_ids)
            for layer, call in zip(parts.layers, calls, strict=True):
                hidden = call_layer(layer, hidden, call, attend, StateRecorder())
            parts.head(hidden)
    except Exception as error:
        raise ConfigError(
            f"--num-shard cannot be honoured: this {structure.family} model does not run split over ranks "
            f"({first_line(error)[:200]}). Use --pipeline-parallel-size or --data-parallel-size."
        ) from None


def _cut_parameters(model: Any, partition: RankPartition) -> None:
    """Gives each parameter the shape of this rank's slice of it."""
    for module_name, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            order = -1 if is_transposed(module) else 1
            shape = partition.cut_shape(f"{module_name}.{name}", tuple(parameter.shape)[::order])[::order]
            setattr(module, name, frozen(parameter.new_empty(shape)))
        if is_transposed(module):
            module.nf = module.weight.shape[1]
