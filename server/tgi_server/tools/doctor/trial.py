"""The checks that open the device. They run in a process that holds what an engine holds, and no more."""

import contextlib
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.config.parallel import RankInfo
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_process import join_replica
from tgi_server.executor.supervision.child_main import ChildArguments, Rendezvous
from tgi_server.planner.report import as_json
from tgi_server.planner.specs import KVCacheSpec, ModelSpec
from tgi_server.platforms import doctor_checks
from tgi_server.platforms.finding import Finding
from tgi_server.platforms.selection import prepare_device
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.doctor import step_times, verdicts
from tgi_server.tools.doctor.workload import Transcript, Workload, prose_ids

if TYPE_CHECKING:
    from tgi_server.executor.rendezvous import ReplicaGroup
    from tgi_server.worker.worker import Worker

logger = logging.getLogger(__name__)

_FAR_CHECK = "tokens far"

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
    """A section of the JSON report."""

    name: str
    values: dict[str, Any]


class Evidence(NamedTuple):
    """The engine's answers, which are compared with transformers once this process has freed its memory."""

    folder: str
    parameters: int
    margin: float
    transcripts: dict[str, list[Transcript]]  # by check


def try_device(config: Config) -> Iterator[Finding]:
    config = config.with_settings(quant_config=None)  # that file names a model's layers
    device = prepare_device(config)(_ANY_MODEL)
    yield from doctor_checks.check_after_open(config, device)


def try_model(
    config: Config, rank_info: RankInfo, rendezvous: Rendezvous
) -> Iterator[Finding | Figures | Evidence]:
    """Runs on each rank of a replica. The first builds the engine that a server would, and checks it."""
    config = config.with_settings(warmup="full")
    worker, group = join_replica(ChildArguments(config=config, rank_info=rank_info, rendezvous=rendezvous))
    for finding in doctor_checks.check_after_open(config, worker.device):
        if not rank_info.rank:
            yield finding
        elif finding.verdict in ("warn", "fail"):
            yield replace(finding, check=f"{finding.check} (rank {rank_info.rank})")
    if not rank_info.rank:
        yield from _try_engine(worker, group)
    elif group is not None:
        worker.load_model()
        with contextlib.suppress(EOFError, ConnectionError):  # the first rank has ended
            group.serve(worker)


def _try_engine(worker: "Worker", group: "ReplicaGroup | None") -> Iterator[Finding | Figures | Evidence]:
    from tgi_server.executor.executor import ReplicaExecutor

    config, checkpoint, structure, device, plan = worker.engine_config
    yield Figures("plan", as_json(plan))
    yield Figures("model", {"type": checkpoint.model_config.model_type, "sha": checkpoint.sha})
    if not plan.generates:
        raise ConfigError(
            f"{config.model.model_id} generates no text, which these checks need: name a model that does, "
            "and give this one as --embedding-model or --reranker-model to have it loaded and warmed too."
        )
    prose = prose_ids(checkpoint.tokenizer(), plan.model.vocab_size)
    engine = create_engine(worker.engine_config, worker, group)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    warm = engine.status()
    detail = f"{config.model.model_id} in {plan.device.dtype}, {len(plan.buckets.all)} buckets warm"
    if plan.parallel.replica_size > 1:
        detail += f" on {plan.parallel.replica_size} ranks"
    if plan.parallel.data > 1:
        detail += f" (the first of {plan.parallel.data} replicas; the others were not started)"
    yield Finding("model", "pass", detail)

    logger.info("Running requests.")
    workload = Workload(engine, prose, config.sampling.max_top_n_tokens)
    alone, batched = workload.alone(), workload.batched()
    transcripts = {"tokens alone": alone.transcripts, "tokens batched": batched.transcripts}
    runs = {"alone": alone}
    if reason := verdicts.reason_to_skip_far(structure.spec, plan.limits):
        yield Finding(_FAR_CHECK, "info", f"skipped, as {reason}")
    else:
        runs["far"] = workload.far()
        transcripts[_FAR_CHECK] = runs["far"].transcripts
    parameters = structure.spec.linear_parameters + structure.spec.other_parameters
    yield Evidence(str(checkpoint.weights_folder), parameters, verdicts.margin(plan.device), transcripts)
    runs |= {"long": workload.long_prompt(), "batched": workload.full_batch()}
    speed = verdicts.measure_speed(runs["long"], alone, runs["batched"])
    workload.mixed()

    assert isinstance(engine.executor, ReplicaExecutor)
    status, peaks = engine.status(), engine.executor.collective_rpc(type(worker).peak_memory)
    totals = [rank.memory.total for rank in plan.ranks] or [plan.memory.total]
    # The rank that comes closest to its plan, or exceeds it the most, stands for all.
    peak, planned = max(zip(peaks, totals, strict=True), key=lambda pair: pair[0] / pair[1])
    yield verdicts.judge_requests(workload.requests, workload.errors)
    yield verdicts.judge_compilations(status)
    if doctor_checks.can_fall_back(device):
        yield verdicts.judge_fallbacks(warm, status)
    yield verdicts.judge_memory(peak, planned)
    yield Figures("memory_bytes", {"peak": peak, "planned": planned})
    if not workload.errors:
        yield verdicts.describe_speed(speed, plan.limits.max_batch_size)
        yield Figures("tokens_per_second", speed)
        times = step_times.measure(runs, plan)
        yield step_times.describe(times, plan)
        yield Figures("step_times", times)
