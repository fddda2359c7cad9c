"""The functions that run in a process of their own, which holds the device.

A Gaudi card serves one process, in the mode that was set before torch was imported. So this module imports
torch, and the helpers that do, only once the device has been chosen.
"""

import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.buckets import Bucket, replace_buckets
from tgi_server.planner.limits import ceil_div
from tgi_server.platforms.selection import prepare_device
from tgi_server.protocol.messages import Output, Request, Status
from tgi_server.protocol.training import JobFolder

_TIMED_RUNS = 3
_BUCKETS_OF_A_KIND = 6


class StepTime(msgspec.Struct):
    bucket: str
    measured: float
    estimated: float


class Served(msgspec.Struct):
    """What an engine did with some batches of requests."""

    hardware: str
    execution: str
    outputs: list[list[Output]]  # by request
    status: Status
    used_buckets: list[Bucket]
    peak_bytes: int
    planned_bytes: int
    step_times: list[StepTime]


def find_device(settings):
    return prepare_device(Config.from_settings(**settings)).name


def serve(settings, batches, times_steps):
    """Serves one batch after another. A request names its adapter, whose version is known only here."""
    engine = _open_warm(settings)
    from small_models import run

    worker, outputs, used = engine.executor.worker, [], set()
    submit = worker.submit
    worker.submit = lambda step: used.add(step.bucket) or submit(step)
    for batch in msgspec.convert(batches, list[list[Request]]):
        outputs += run(engine, *(_with_version(request, engine.info.adapters) for request in batch))
    device, plan = worker.device, engine.plan
    buckets = plan.buckets.prefill + plan.buckets.decode if times_steps else ()
    served = Served(
        device.hardware(),
        plan.device.execution,
        outputs,
        engine.status(),
        sorted(used),
        device.peak_memory(),
        plan.memory.total,
        [StepTime(str(bucket), _time(engine, bucket), plan.cost.seconds(bucket)) for bucket in buckets],
    )
    return msgspec.to_builtins(served)


def fine_tune(settings, job):
    """Runs a job, and returns its losses."""
    engine = _open_warm(settings)
    from training_runs import losses, work

    return losses(work(engine, JobFolder(Path(job))))


def _open_warm(settings):
    settings = {name: tuple(value) if isinstance(value, list) else value for name, value in settings.items()}
    engine_config = create_engine_config(Config.from_settings(**settings))
    engine = create_engine(engine_config._replace(plan=_with_few_buckets(engine_config.plan)))
    while not engine.warmup.done:
        engine.warmup.warm_next()
    return engine


def _with_few_buckets(plan):
    """Keeps an even sample of the planner's buckets, since Gaudi takes minutes to compile them all."""
    if plan.model.uses_fallback:  # its largest bucket does not hold every step, so it needs them all
        return plan
    buckets = plan.buckets
    kept = [bucket for bucket in buckets.prefill if not bucket.blocks][-1:]  # its attention needs no mask
    for kind in (buckets.prefill, buckets.decode):
        kept += kind[-2 :: -ceil_div(len(kind), _BUCKETS_OF_A_KIND)]  # the last one always stays
    return replace(plan, buckets=replace_buckets(buckets, kept, plan.limits))


def _with_version(request, versions):
    version = versions[request.adapter] if request.adapter else ""
    return replace(request, adapter=version, cache_salt=version)


def _time(engine, bucket):
    """Returns the least time of a step of padding, which costs flat attention as much as a full one."""
    seconds = []
    for _ in range(_TIMED_RUNS):
        started = time.perf_counter()
        engine.executor.warm_up(bucket)
        seconds.append(time.perf_counter() - started)
    return min(seconds)
