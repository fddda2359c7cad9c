"""Requests arrive at random while a job trains. Time is scaled so that serving alone is half of it."""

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

from tgi_benchmark.contenders.ours import serving
from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint, send_run
from tgi_benchmark.prompts import load_tokenizer, make_prompts
from tgi_benchmark.results import Workload
from tgi_benchmark.training.trainers import LENGTH, RANK, Counter, own_job, peft_process

TRAINING, LATENCY = "Training, tokens/s", "Mean latency, s"
# Training is counted from a later arrival to the last, so that the backlog is alike at both ends.
_ARRIVALS_TO_SETTLE = 4
_STEP_SECONDS = "tgi_batch_inference_duration_sum"


class Setting(NamedTuple):
    name: str
    bound: float | None  # in mean gaps; None trains with PEFT, in a process of its own
    shares_passes: bool = False
    pause: float | None = None  # in mean gaps; None leaves it to the server


class _Counts(NamedTuple):
    steps: int
    prefill_seconds: float
    decode_seconds: float


class _Tally(NamedTuple):
    before: _Counts
    after: _Counts
    seconds: float
    latencies: list[float]
    waits: list[float]
    pause: float


def settings_for(bounds: Sequence[float], pauses: Sequence[float], skipped: Sequence[str]) -> list[Setting]:
    others = {
        "shared": Setting("bound 1, shared passes", 1, True),
        "peft": Setting("separate PEFT process", None),
    }
    deferred = (Setting(f"bound {bound:g}", bound) for bound in sorted({*bounds}))
    return [
        Setting("only when idle", 0),
        *deferred,
        *(Setting(f"bound 1, pause {pause:g}", 1, pause=pause) for pause in sorted({*pauses})),
        *(each for key, each in others.items() if key not in skipped),
    ]


def measure_training(
    model_id: str, settings: Sequence[Setting], workload: Workload
) -> dict[str, dict[str, float]]:
    tokenizer, tallies = load_tokenizer(model_id), {setting: list[_Tally]() for setting in settings}
    prompts = make_prompts(tokenizer, workload)
    texts = list(islice(make_prompts(tokenizer, replace(workload, input_tokens=LENGTH + 16)), 16))
    if workload.requests_per_run < 2 * _ARRIVALS_TO_SETTLE:
        raise BenchmarkError(f"--requests must be at least {2 * _ARRIVALS_TO_SETTLE}.")
    with contextlib.ExitStack() as stack, progress("Measuring", workload.runs * len(settings)) as advance:
        plain = stack.enter_context(serving(model_id, *_limits(workload)))
        gap = 2 * statistics.median(asyncio.run(_ask(plain, workload, next(prompts)))[0] for _ in range(5))
        urls = {
            each: plain if each.bound is None else stack.enter_context(_tuning(model_id, workload, each, gap))
            for each in settings
        }
        for number in range(workload.runs):
            arrivals = _arrivals(workload, number, gap)
            for setting, url in urls.items():
                with peft_process(model_id) if setting.bound is None else own_job(url, texts) as count:
                    tallies[setting].append(asyncio.run(_run(url, workload, prompts, arrivals, count)))
                advance(1)
    rows = {setting.name: _figures(setting, own, gap) for setting, own in tallies.items()}
    idle = rows[settings[0].name][TRAINING]
    return {name: row | {"To idle only": row[TRAINING] / idle if idle else 0} for name, row in rows.items()}


def _limits(workload: Workload) -> tuple[str, ...]:
    longest = (workload.input_tokens or 0) + workload.output_tokens
    return (
        "--max-total-tokens",
        str(longest),
        "--max-batch-total-tokens",
        str(32 * longest),
        "--max-batch-size",
        "32",
    )


@contextlib.contextmanager
def _tuning(model_id: str, workload: Workload, setting: Setting, gap: float) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        flags = (
            *("--adapter-dir", folder, "--fine-tuning", "--max-loras", "1", "--max-lora-rank", str(RANK)),
            *(
                "--max-training-tokens",
                str(LENGTH),
                "--training-defer-seconds",
                str((setting.bound or 0) * gap),
            ),
            *("--training-shares-passes", str(setting.shares_passes)),
            *(("--training-pause-seconds", str(setting.pause * gap)) if setting.pause else ()),
        )
        with serving(model_id, *_limits(workload), *flags) as url:
            yield url


def _arrivals(workload: Workload, number: int, gap: float) -> list[float]:
    """Evenly spread over their range and then shuffled, so that even a short run has the right mean."""
    count = workload.requests_per_run - _ARRIVALS_TO_SETTLE
    gaps = [2 * gap * (at + 0.5) / count for at in range(count)]
    random.Random(f"{workload.seed} {number}").shuffle(gaps)
    return list(accumulate(gaps[-_ARRIVALS_TO_SETTLE:] + gaps))


async def _run(
    url: str, workload: Workload, prompts: Iterator[str], arrivals: list[float], count: Counter
) -> _Tally:
    *texts, last = islice(prompts, len(arrivals) + 1)
    start = time.monotonic()

    async def on_time(due: float, prompt: str) -> tuple[float, float]:
        await asyncio.sleep(start + due - time.monotonic())
        return await _ask(url, workload, prompt)

    async def count_at(due: float) -> _Counts:
        await asyncio.sleep(start + due - time.monotonic())
        return _Counts(await asyncio.to_thread(count), *await _serving_seconds(url))

    edges = arrivals[_ARRIVALS_TO_SETTLE - 1], arrivals[-1]
    counting = asyncio.gather(*map(count_at, edges))
    latencies, waits = zip(*await asyncio.gather(*map(on_time, arrivals, texts)), strict=True)
    before, after = await counting
    [streamed] = (await send_run(Endpoint(url), workload, [last], None, lambda _: None))[0].requests
    return _Tally(
        before, after, edges[1] - edges[0], list(latencies), list(waits), streamed.longest_pause_seconds or 0
    )


async def _serving_seconds(url: str) -> tuple[float, float]:
    async with aiohttp.ClientSession() as session, session.get(f"{url}/metrics") as reply:
        samples = (
            each for family in text_string_to_metric_families(await reply.text()) for each in family.samples
        )
    sums = {each.labels["method"]: each.value for each in samples if each.name == _STEP_SECONDS}
    return sums.get("prefill", 0), sums.get("decode", 0)


async def _ask(url: str, workload: Workload, prompt: str) -> tuple[float, float]:
    """The seconds to its end, and to its first step. Only a whole reply says the second."""
    started, body = time.monotonic(), Endpoint(url).body(replace(workload, api="tgi"), prompt)
    async with aiohttp.ClientSession() as session, session.post(f"{url}/generate", json=body) as reply:
        if reply.status != 200:
            raise BenchmarkError(f"A request failed: {await reply.text()}")
        waited = sum(int(reply.headers[f"x-{stage}-time"]) for stage in ("validation", "queue")) / 1000
        return time.monotonic() - started, waited


def _figures(setting: Setting, tallies: list[_Tally], gap: float) -> dict[str, float]:
    waits, bound = [wait for tally in tallies for wait in tally.waits], (setting.bound or 0) * gap
    seconds = sum(tally.seconds for tally in tallies)
    steps, prefill, decode = (
        sum(tally.after[at] - tally.before[at] for tally in tallies) / seconds for at in range(3)
    )
    return {
        "Bound, s": bound,
        TRAINING: LENGTH * steps,
        "Prefill, %": 100 * prefill,
        "Decode, %": 100 * decode,
        LATENCY: statistics.fmean(each for tally in tallies for each in tally.latencies),
        "Longest wait, s": max(waits),
        "Start in time, %": 100 * sum(wait <= bound for wait in waits) / len(waits),
        "Longest pause, s": max(tally.pause for tally in tallies),
    }
