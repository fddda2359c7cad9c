"""The checks that open the device. They run in a process that holds what an engine holds, and no more."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.engine_config import EngineConfig
from tgi_server.planner.report import as_json
from tgi_server.planner.specs import KVCacheSpec, ModelSpec
from tgi_server.platforms import doctor_checks
from tgi_server.platforms.finding import Finding
from tgi_server.platforms.selection import prepare_device
from tgi_server.tools.doctor import verdicts
from tgi_server.tools.doctor.workload import Transcript, Workload, prose_ids

logger = logging.getLogger(__name__)

# A device opens for a model, so with none it is given the sizes of a small one.
_ANY_MODEL = ModelSpec(
    checkpoint_dtype="bfloat16",
    max_positions=None,
    vocab_size=256,
    hidden_size=64,
    widest_activation=64,
    linear_parameters=0,
    other_parameters=0,
    cache_groups=(KVCacheSpec(layers=(0,), heads=1, kv_heads=1, head_dim=64),),
)


class Figures(NamedTuple):
    """A section of the report, for programs."""

    name: str
    values: dict[str, Any]


class Evidence(NamedTuple):
    """For the reference to judge, once this process has given its memory back."""

    folder: str
    parameters: int
    margin: float
    transcripts: dict[str, list[Transcript]]  # by check


def try_device(config: Config) -> Iterator[Finding]:
    config = config.with_settings(quant_config=None)  # it names a model's layers
    device = prepare_device(config)(_ANY_MODEL)
    yield from doctor_checks.check_after_open(config, device)


def try_model(config: Config) -> Iterator[Finding | Figures | Evidence]:
    engine_config = create_engine_config(config.with_settings(warmup="full"))
    plan, model_config = engine_config.plan, engine_config.checkpoint.model_config
    yield from doctor_checks.check_after_open(config, engine_config.device)
    yield Figures("plan", as_json(plan))
    yield Figures("model", {"type": model_config.model_type, "sha": engine_config.checkpoint.sha})
    yield from _try_engine(engine_config)


def _try_engine(engine_config: EngineConfig) -> Iterator[Finding | Figures | Evidence]:
    config, checkpoint, _, device, plan = engine_config
    prose = prose_ids(checkpoint.tokenizer(), plan.model.vocab_size)
    engine = create_engine(engine_config)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    warm = engine.status()
    yield Finding(
        "model",
        "pass",
        f"{config.model.model_id} in {plan.device.dtype}, {len(plan.buckets.all)} shapes warm",
    )

    logger.info("Running requests.")
    workload = Workload(engine, prose, config.sampling.max_top_n_tokens)
    alone, batched = workload.alone(), workload.batched()
    transcripts = {"tokens alone": alone.transcripts, "tokens batched": batched.transcripts}
    parameters = plan.model.linear_parameters + plan.model.other_parameters
    yield Evidence(str(checkpoint.weights_folder), parameters, verdicts.margin(plan.device), transcripts)
    speed = verdicts.measure_speed(workload.long_prompt(), alone, workload.full_batch())
    workload.mixed()

    peak, status = device.peak_memory(), engine.status()
    yield verdicts.judge_requests(workload.requests, workload.errors)
    yield verdicts.judge_compilations(status)
    if doctor_checks.can_fall_back(device):
        yield verdicts.judge_fallbacks(warm, status)
    yield verdicts.judge_memory(peak, plan.memory.total)
    yield Figures("memory_bytes", {"peak": peak, "planned": plan.memory.total})
    if not workload.errors:
        yield verdicts.describe_speed(speed, plan.limits.max_batch_size)
        yield Figures("tokens_per_second", speed)
