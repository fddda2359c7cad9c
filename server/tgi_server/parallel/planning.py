"""The plan of a mesh. Each rank plans for its own share and card, and the tightest limits hold for all."""

from typing import Any

import torch
from msgspec.structs import replace

from tgi_protocol.config import Config
from tgi_protocol.errors import ConfigError
from tgi_protocol.mesh import Mesh, Seat
from tgi_server.model.anatomy import Anatomy
from tgi_server.model.building import weightless_model
from tgi_server.model.linear import frozen, is_transposed
from tgi_server.model.parts import call_layer
from tgi_server.model.repository import first_line
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.parallel.share import RankShare
from tgi_server.plan.facts import DeviceFacts
from tgi_server.plan.memory import plan_memory
from tgi_server.plan.planner import Plan, RankPlan, make_plan


def plan_mesh(config: Config, anatomy: Anatomy, device: DeviceFacts, seat: Seat) -> Plan:
    """As it is if every card has the memory that this one has."""
    seats = seat.mesh.seats(0)
    shares = [RankShare(anatomy, each) for each in seats]
    facts = [share.facts() for share in shares]
    tightest = min((make_plan(config, each, device) for each in dict.fromkeys(facts)), key=tightness)
    ranks = tuple(
        RankPlan(share.layers.start, share.layers.stop - 1, plan_memory(tightest.limits, own, device))
        for share, own in zip(shares, facts, strict=True)
    )
    return replace(
        tightest, model=facts[seat.rank], memory=ranks[seat.rank].memory, mesh=seat.mesh, ranks=ranks
    )


def tightness(plan: Plan) -> tuple[int, int]:
    return plan.limits.pool_blocks, plan.limits.max_batch_total_tokens


def try_shard(model_config: Any, config: Config, anatomy: Anatomy, shards: int) -> None:
    """Runs one without weights, as a family may count its heads in a way that we do not know."""
    share = RankShare(anatomy, Seat(Mesh(tensor=shards)))
    wanted = {(group.heads, group.kv_heads) for group in share.facts().cache_groups}

    def attend(query: torch.Tensor, key: torch.Tensor, *_: Any) -> torch.Tensor:
        if (query.shape[1], key.shape[1]) not in wanted:
            raise ValueError(f"a shard has {query.shape[1]} heads")
        return query

    model = weightless_model(model_config, config.trust_remote_code)
    try:
        with torch.device("meta"), torch.no_grad(), autocast_on_meta():
            _shrink(model, share)
            share.strip(model)
            parts, token_ids = share.take_apart(model, anatomy), torch.zeros(3, dtype=torch.long)
            hidden, calls = parts.embed(token_ids, token_ids)
            for layer, call in zip(parts.layers, calls, strict=True):
                hidden = call_layer(layer, hidden, call, attend=attend)
            parts.head(hidden)
    except Exception as error:
        raise ConfigError(
            f"--num-shard cannot be honoured: this {anatomy.family} model does not run in shards "
            f"({first_line(error)[:200]}). Use --pipeline-parallel-size or --data-parallel-size."
        ) from None


def _shrink(model: Any, share: RankShare) -> None:
    for owner, module in model.named_modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            turn = -1 if is_transposed(module) else 1
            shape = share.cut_shape(f"{owner}.{name}", tuple(parameter.shape)[::turn])[::turn]
            setattr(module, name, frozen(parameter.new_empty(shape)))
        if is_transposed(module):
            module.nf = module.weight.shape[1]
