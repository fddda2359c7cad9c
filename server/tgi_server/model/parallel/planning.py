"""Plans a replica of several ranks. Each has its own part of the model, and the tightest limits apply."""

from typing import Any

import torch
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.layers.linear import frozen, is_transposed
from tgi_server.model.building import weightless_model
from tgi_server.model.files.repository import first_line
from tgi_server.model.parallel.partition import RankPartition
from tgi_server.model.parts import call_layer
from tgi_server.model.structure import ModelStructure
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.planner.memory import plan_memory
from tgi_server.planner.planner import Plan, RankPlan, make_plan
from tgi_server.planner.specs import DeviceSpec
from tgi_server.protocol.errors import ConfigError


def plan_ranks(config: Config, structure: ModelStructure, device: DeviceSpec, rank_info: RankInfo) -> Plan:
    """Returns this rank's plan, on the assumption that every rank's device has as much memory as its own."""
    rank_infos = rank_info.parallel.rank_infos(0)
    partitions = [RankPartition(structure, each) for each in rank_infos]
    specs = [partition.spec() for partition in partitions]
    tightest = min((make_plan(config, each, device) for each in dict.fromkeys(specs)), key=cache_capacity)
    ranks = tuple(
        RankPlan(
            partition.layers.start, partition.layers.stop - 1, plan_memory(tightest.limits, spec, device)
        )
        for partition, spec in zip(partitions, specs, strict=True)
    )
    return replace(
        tightest,
        model=specs[rank_info.rank],
        memory=ranks[rank_info.rank].memory,
        parallel=rank_info.parallel,
        ranks=ranks,
    )


def cache_capacity(plan: Plan) -> tuple[int, int]:
    """Returns a key that sorts the plan with the smallest KV cache first."""
    return plan.limits.num_kv_blocks, plan.limits.max_batch_total_tokens


def check_tensor_parallel(
    model_config: Any, config: Config, structure: ModelStructure, tensor_size: int
) -> None:
    """Runs one tensor-parallel rank without weights, and refuses a family that does not split correctly.

    A family may derive its number of heads in a way that the partition does not know.
    """
    partition = RankPartition(structure, RankInfo(ParallelLayout(tensor=tensor_size)))
    expected_heads = {(group.heads, group.kv_heads) for group in partition.spec().cache_groups}

    def attend(query: torch.Tensor, key: torch.Tensor, *_: Any) -> torch.Tensor:
        if (query.shape[1], key.shape[1]) not in expected_heads:
            raise ValueError(f"a rank has {query.shape[1]} heads")
        return query

    model = weightless_model(model_config, config.model.trust_remote_code)
    try:
        with torch.device("meta"), torch.no_grad(), autocast_on_meta():
            _cut_parameters(model, partition)
            partition.strip(model)
            parts, token_ids = partition.take_apart(model, structure), torch.zeros(3, dtype=torch.long)
            hidden, calls = parts.embed(token_ids, token_ids)
            for layer, call in zip(parts.layers, calls, strict=True):
                hidden = call_layer(layer, hidden, call, attend=attend)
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
