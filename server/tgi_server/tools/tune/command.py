"""`plan --tune` fits the buckets to the traffic that a server has recorded."""

import logging

import msgspec
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS, Buckets, has_manual_buckets, with_shapes
from tgi_server.planner.planner import Plan
from tgi_server.planner.tuning.needs import Needs, cost
from tgi_server.planner.tuning.store import Store
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.tune.search import best_shapes

logger = logging.getLogger(__name__)


def tune(plan: Plan, config: Config, count: int) -> Plan:
    """Stores the best `count` buckets for the recorded traffic, and returns the untuned `plan` with them."""
    if not 2 <= count <= MAX_MODEL_BUCKETS:
        raise ConfigError(f"--tune takes a number of buckets from 2 to {MAX_MODEL_BUCKETS}; got {count}.")
    if plan.model.uses_fallback or has_manual_buckets(config):
        raise ConfigError("--tune cannot be honoured for the fallback runner, or with manually set buckets.")
    store = Store(config, plan)
    try:
        if not (histogram := Needs(dict(store.read().needs))):
            raise ConfigError(
                f"There is no histogram at {store.path}: serve some traffic first, with this model, device, "
                "--compile-cache, --block-size and bucket variables."
            )
        best = best_shapes(histogram, plan, config, count)
        with store.edit() as record:
            record.tuned = best
    except (OSError, msgspec.DecodeError) as error:
        raise ConfigError(f"{store.path} cannot be used ({error}): make it writable, or delete it.") from None
    tuned = with_shapes(plan.buckets, best)
    logger.info(
        "Padding was about %.1f%% of the work of %d steps on the planned buckets, and is %.1f%% on these. "
        "The next launch uses them.",
        *(
            100 * padding_fraction(histogram, plan.buckets, plan),
            histogram.total(),
            100 * padding_fraction(histogram, tuned, plan),
        ),
    )
    return replace(plan, buckets=tuned)


def padding_fraction(histogram: Needs, buckets: Buckets, plan: Plan) -> float:
    """Returns the fraction of the histogram's cost on `buckets` that is padding."""
    manager = BucketManager.all_warm(buckets)
    largest = {"prefill": buckets.prefill[-1], "decode": buckets.decode[-1]}
    useful = spent = 0.0
    for step, count in histogram.items():
        limit = largest[step.kind]
        clamped = replace(step, tokens=min(step.tokens, limit.tokens), blocks=min(step.blocks, limit.blocks))
        useful += count * cost(clamped, plan)
        spent += count * cost(manager.fit(clamped.kind, clamped.tokens, clamped.blocks), plan)
    return 1 - useful / spent
