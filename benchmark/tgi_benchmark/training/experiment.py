"""Sends requests at random times while a fine-tuning job runs.

The mean gap between requests is twice a request's unloaded latency, so serving alone would use half the time.
"""

import asyncio
import contextlib
import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

import aiohttp
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.process import start_server
from tgi_benchmark.prompts import load_tokenizer, make_prompts
from tgi_benchmark.results import Workload
from tgi_benchmark.training.trainers import LORA_RANK, SEQUENCE_LENGTH, StepCounter, peft_process, server_job

TRAINING, LATENCY = "Training, tokens/s", "Mean latency, s"
# Training is counted only after this many arrivals, so that both ends of the window have a similar backlog.
_SETTLING_ARRIVALS = 4
_STEP_SECONDS_METRIC = "tgi_batch_inference_duration_sum"


class TrainingSetup(NamedTuple):
    """One way to share the machine between training and serving."""

    name: str
    bound: float | None  # the deferral limit, in mean gaps; None trains in a separate PEFT process
    shares_passes: bool = False
    pause: float | None = None  # the longest pause of a stream, in mean gaps; None keeps the default


class _Counts(NamedTuple):
    """Cumulative training steps and serving time, at one moment."""

    steps: int
    prefill_seconds: float
    decode_seconds: float


class _RunResult(NamedTuple):
    """The observations of one run."""

    before: _Counts
    after: _Counts
    seconds: float
    latencies: list[float]
    waits: list[float]
    pause: float


def training_setups(
    bounds: Sequence[float], pauses: Sequence[float], skipped: Sequence[str]
) -> list[TrainingSetup]:
    others = {
        "shared": TrainingSetup("bound 1, shared passes", 1, True),
        "peft": TrainingSetup("separate PEFT process", None),
    }
    deferred = (TrainingSetup(f"bound {bound:g}", bound) for bound in sorted({*bounds}))
    return [
        TrainingSetup("only when idle", 0),
        *deferred,
        *(TrainingSetup(f"bound 1, pause {pause:g}", 1, pause=pause) for pause in sorted({*pauses})),
        *(each for key, each in others.items() if key not in skipped),
    ]


def measure_training(
    model_id: str, setups: Sequence[TrainingSetup], workload: Workload
) -> dict[str, dict[str, float]]:
    tokenizer, results = load_tokenizer(model_id), {setup: list[_RunResult]() for setup in setups}
    prompts = make_prompts(tokenizer, workload)
    texts = list(islice(make_prompts(tokenizer, replace(workload, input_tokens=SEQUENCE_LENGTH + 16)), 16))
    if workload.requests_per_run < 2 * _SETTLING_ARRIVALS:
        raise BenchmarkError(f"--requests must be at least {2 * _SETTLING_ARRIVALS}.")
    with contextlib.ExitStack() as stack, progress("Measuring", workload.runs * len(setups)) as advance:
        plain = stack.enter_context(start_server(model_id, *_limit_flags(workload)))
        gap = 2 * statistics.median(
            asyncio.run(_timed_request(plain, workload, next(prompts)))[0] for _ in range(5)
        )
        urls = {
            each: plain
            if each.bound is None
            else stack.enter_context(_fine_tuning_server(model_id, workload, each, gap))
            for each in setups
        }
        for number in range(workload.runs):
            arrivals = _arrivals(workload, number, gap)
            for setup, url in urls.items():
                with peft_process(model_id) if setup.bound is None else server_job(url, texts) as count:
                    results[setup].append(asyncio.run(_run(url, workload, prompts, arrivals, count)))
                advance(1)
    rows = {setup.name: _figures(setup, runs, gap) for setup, runs in results.items()}
    idle = rows[setups[0].name][TRAINING]
    return {name: row | {"To idle only": row[TRAINING] / idle if idle else 0} for name, row in rows.items()}


def _limit_flags(workload: Workload) -> tuple[str, ...]:
    tokens = (workload.input_tokens or 0) + workload.output_tokens
    return (
        *("--max-total-tokens", str(tokens)),
        *("--max-batch-total-tokens", str(32 * tokens), "--max-batch-size", "32"),
    )


@contextlib.contextmanager
def _fine_tuning_server(model_id: str, workload: Workload, setup: TrainingSetup, gap: float) -> Iterator[str]:
    """Runs a server with fine-tuning enabled, and yields its URL."""
    with tempfile.TemporaryDirectory() as folder:
        flags = (
            *("--fine-tuning", "--adapter-dir", folder),
            *("--max-loras", "1", "--max-lora-rank", str(LORA_RANK)),
            *("--max-training-tokens", str(SEQUENCE_LENGTH)),
            *("--training-defer-seconds", str((setup.bound or 0) * gap)),
            *("--training-shares-passes", str(setup.shares_passes)),
            *(("--training-pause-seconds", str(setup.pause * gap)) if setup.pause else ()),
        )
        with start_server(model_id, *_limit_flags(workload), *flags) as url:
            yield url


def _arrivals(workload: Workload, number: int, gap: float) -> list[float]:
    """Returns a run's arrival times.

    The gaps are evenly spaced values in random order, so that even a short run has the right mean.
    """
    count = workload.requests_per_run - _SETTLING_ARRIVALS
    gaps = [2 * gap * (index + 0.5) / count for index in range(count)]
    random.Random(f"{workload.seed} {number}").shuffle(gaps)
    return list(accumulate(gaps[-_SETTLING_ARRIVALS:] + gaps))


async def _run(
    url: str, workload: Workload, prompts: Iterator[str], arrivals: list[float], count: StepCounter
) -> _RunResult:
    *texts, last = islice(prompts, len(arrivals) + 1)
    start = time.monotonic()

    async def send_on_schedule(due: float, prompt: str) -> tuple[float, float]:
        await asyncio.sleep(start + due - time.monotonic())
        return await _timed_request(url, workload, prompt)

    async def count_at(due: float) -> _Counts:
        await asyncio.sleep(start + due - time.monotonic())
        return _Counts(await asyncio.to_thread(count), *await _serving_seconds(url))

    window = arrivals[_SETTLING_ARRIVALS - 1], arrivals[-1]
    counting = asyncio.gather(*map(count_at, window))
    latencies, waits = zip(*await asyncio.gather(*map(send_on_schedule, arrivals, texts)), strict=True)
    before, after = await counting
    [streamed] = (await send_run(Endpoint(url), workload, [last], None, lambda _: None))[0].requests
    return _RunResult(
        before,
        after,
        window[1] - window[0],
        list(latencies),
        list(waits),
        streamed.longest_pause_seconds or 0,
    )


async def _serving_seconds(url: str) -> tuple[float, float]:
    async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics") as reply:
        samples = (
            each for family in text_string_to_metric_families(await reply.text()) for each in family.samples
        )
    sums = {each.labels["method"]: each.value for each in samples if each.name == _STEP_SECONDS_METRIC}
    return sums.get("prefill", 0), sums.get("decode", 0)


async def _timed_request(url: str, workload: Workload, prompt: str) -> tuple[float, float]:
    """Returns a request's latency and its wait before the first step.

    Only a non-streamed reply reports the wait.
    """
    started, body = time.monotonic(), Endpoint(url).body(replace(workload, api="tgi"), prompt)
    async with aiohttp.ClientSession() as session, session.post(f"{url}/generate", json=body) as reply:
        if reply.status != 200:
            raise BenchmarkError(f"A request failed: {await reply.text()}")
        waited = sum(int(reply.headers[f"x-{stage}-time"]) for stage in ("validation", "queue")) / 1000
        return time.monotonic() - started, waited


def _figures(setup: TrainingSetup, results: list[_RunResult], gap: float) -> dict[str, float]:
    waits, bound = [wait for result in results for wait in result.waits], (setup.bound or 0) * gap
    seconds = sum(result.seconds for result in results)
    steps, prefill, decode = (
        sum(result.after[index] - result.before[index] for result in results) / seconds for index in range(3)
    )
    return {
        "Bound, s": bound,
        TRAINING: SEQUENCE_LENGTH * steps,
        "Prefill, %": 100 * prefill,
        "Decode, %": 100 * decode,
        LATENCY: statistics.fmean(each for result in results for each in result.latencies),
        "Longest wait, s": max(waits),
        "Start in time, %": 100 * sum(wait <= bound for wait in waits) / len(waits),
        "Longest pause, s": max(result.pause for result in results),
    }
