"""Times engines that take single steps in turn, so that a drift in the machine's speed favours none."""

import random
import statistics
from collections import defaultdict
from operator import truediv
from typing import NamedTuple

from tgi_benchmark.results import Workload
from tgi_server.engine.core import EngineCore
from tgi_server.protocol.messages import Request


class StepTime(NamedTuple):
    """The medians of an engine's steps of one kind, and of their ratios to the first engine's."""

    milliseconds: float
    over_first: float


def time_steps(engines: dict[str, EngineCore], workload: Workload) -> dict[str, dict[str, StepTime]]:
    """Returns the times by the kind of step and the engine's name. One more run comes first, to warm up."""
    chance = random.Random(workload.seed)
    _, *runs = [_run(engines, chance, workload) for _ in range(1 + workload.runs)]
    found = {}
    for kind in ("decode", "prefill"):
        times = {name: [each for run in runs for each in run[name, kind]] for name in engines}
        first = next(iter(times.values()))
        found[kind] = {
            name: StepTime(1000 * statistics.median(each), statistics.median(map(truediv, each, first)))
            for name, each in times.items()
            if each
        }
    return found


def _run(
    engines: dict[str, EngineCore], chance: random.Random, workload: Workload
) -> dict[tuple[str, str], list[float]]:
    """Gives the engines the same new requests, and returns the steps' times by engine and kind."""
    vocabulary = range(min(engine.plan.model.vocab_size for engine in engines.values()))
    for number in range(workload.streams):
        prompt = tuple(chance.choices(vocabulary, k=workload.input_tokens or 0))
        for engine in engines.values():
            new_tokens = workload.output_tokens
            engine.add(Request(id=number, prompt_ids=prompt, max_new_tokens=new_tokens, ignore_eos=True))
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    while busy := [name for name, engine in engines.items() if engine.has_work]:
        for name in busy:
            if step := engines[name].step().step:
                times[name, step.kind].append(step.seconds)
    return times
