"""`plan --tune`."""

import logging

import msgspec
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS, Buckets, with_shapes
from tgi_server.planner.manual_buckets import is_by_hand
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning.needs import Needs, cost
from tgi_server.planner.tuning.store import Store
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.tune.search import best_shapes

logger = logging.getLogger(__name__)


def tune(plan: Plan, config: Config, count: int) -> Plan:
    """`plan` has the untuned shapes."""
    if not 2 <= count <= MAX_MODEL_BUCKETS:
        raise ConfigError(f"--tune takes a number of shapes from 2 to {MAX_MODEL_BUCKETS}; got {count}.")
    if plan.model.uses_fallback or is_by_hand(config):
        raise ConfigError("--tune cannot be honoured for the fallback runner, or with buckets given by hand.")
    store = Store(config, plan)
    try:
        if not (needs := Needs(dict(store.read().needs))):
            raise ConfigError(
                f"There is no histogram at {store.path}: serve some traffic first, with this model, device, "
                "--compile-cache, --block-size and bucket variables."
            )
        shapes = best_shapes(needs, plan, config, count)
        with store.edit() as record:
            record.tuned = shapes
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"{store.path} cannot be used ({error}): make it writable, or delete it.") from None
    tuned = with_shapes(plan.buckets, shapes)
    logger.info(
        "Padding was about %.1f%% of the work of %d steps on the planned shapes, and is %.1f%% on these. "
        "The next launch uses them.",
        *(100 * waste(needs, plan.buckets, plan), needs.total(), 100 * waste(needs, tuned, plan)),
    )
    return replace(plan, buckets=tuned)


def waste(needs: Needs, buckets: Buckets, plan: Plan) -> float:
    shapes, largest = (
        BucketManager.all_warm(buckets),
        {"prefill": buckets.prefill[-1], "decode": buckets.decode[-1]},
    )
    useful = spent = 0.0
    for need, count in needs.items():
        limit = largest[need.kind]
        held = replace(need, tokens=min(need.tokens, limit.tokens), blocks=min(need.blocks, limit.blocks))
        useful += count * cost(held, plan)
        spent += count * cost(shapes.fit(held.kind, held.tokens, held.blocks), plan)
    return 1 - useful / spent
