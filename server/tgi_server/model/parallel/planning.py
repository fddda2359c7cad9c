"""The plan of a mesh. Each rank plans for its own share and card, and the tightest limits hold for all."""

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


def plan_mesh(config: Config, structure: ModelStructure, device: DeviceSpec, rank_info: RankInfo) -> Plan:
    """As it is if every card has the memory that this one has."""
    rank_infos = rank_info.mesh.rank_infos(0)
    shares = [RankPartition(structure, each) for each in rank_infos]
    spec = [share.spec() for share in shares]
    tightest = min((make_plan(config, each, device) for each in dict.fromkeys(spec)), key=tightness)
    ranks = tuple(
        RankPlan(share.layers.start, share.layers.stop - 1, plan_memory(tightest.limits, own, device))
        for share, own in zip(shares, spec, strict=True)
    )
    return replace(
        tightest,
        model=spec[rank_info.rank],
        memory=ranks[rank_info.rank].memory,
        mesh=rank_info.mesh,
        ranks=ranks,
    )


def tightness(plan: Plan) -> tuple[int, int]:
    return plan.limits.pool_blocks, plan.limits.max_batch_total_tokens


def try_shard(model_config: Any, config: Config, structure: ModelStructure, shards: int) -> None:
    """Runs one without weights, as a family may count its heads in a way that we do not know."""
    share = RankPartition(structure, RankInfo(ParallelLayout(tensor=shards)))
    wanted = {(group.heads, group.kv_heads) for group in share.spec().cache_groups}

    def attend(query: torch.Tensor, key: torch.Tensor, *_: Any) -> torch.Tensor:
        if (query.shape[1], key.shape[1]) not in wanted:
            raise ValueError(f"a shard has {query.shape[1]} heads")
        return query

    model = weightless_model(model_config, config.model.trust_remote_code)
    try:
        with torch.device("meta"), torch.no_grad(), autocast_on_meta():
            _shrink(model, share)
            share.strip(model)
            parts, token_ids = share.take_apart(model, structure), torch.zeros(3, dtype=torch.long)
            hidden, calls = parts.embed(token_ids, token_ids)
            for layer, call in zip(parts.layers, calls, strict=True):
                hidden = call_layer(layer, hidden, call, attend=attend)
            parts.head(hidden)
    except Exception as error:
        raise ConfigError(
            f"--num-shard cannot be honoured: this {structure.family} model does not run in shards "
            f"({first_line(error)[:200]}). Use --pipeline-parallel-size or --data-parallel-size."
        ) from None


def _shrink(model: Any, share: RankPartition) -> None:
    for owner, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            turn = -1 if is_transposed(module) else 1
            shape = share.cut_shape(f"{owner}.{name}", tuple(parameter.shape)[::turn])[::turn]
            setattr(module, name, frozen(parameter.new_empty(shape)))
        if is_transposed(module):
            module.nf = module.weight.shape[1]
