"""The scenarios that every server is measured on, and how they are sent."""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace
from tokenizers import Tokenizer

from tgi_benchmark.prompts import make_prompts
from tgi_benchmark.results import Run, Workload

# A sender sends all prompts at once, and returns the run with the generated texts.
Sender = Callable[[Workload, list[str]], tuple[Run, list[str]]]


class Scenario(NamedTuple):
    """A load pattern: concurrent streams, each of one or more chat turns."""

    streams: int
    input_tokens: int  # new tokens in each turn
    output_tokens: int
    turns: int = 1
    system_tokens: int = 0  # a system prompt that all streams share

    def __str__(self) -> str:
        kind = f"chats of {self.turns} turns, {self.system_tokens} shared" if self.turns > 1 else "streams"
        name = "1 stream" if self.streams == self.turns == 1 else f"{self.streams} {kind}"
        return f"{name}, {self.input_tokens} in, {self.output_tokens} out"

    @property
    def max_total_tokens(self) -> int:
        return self.system_tokens + self.turns * (self.input_tokens + self.output_tokens)


SCENARIOS = {
    "single": Scenario(1, 128, 128),
    "batch": Scenario(16, 128, 128),
    "prompts": Scenario(8, 1024, 32),
    "chats": Scenario(16, 32, 32, turns=4, system_tokens=512),
}
WARMUP_SCENARIO = Scenario(16, 16, 4)


def run_scenario(send: Sender, scenario: Scenario, tokenizer: Tokenizer, seed: str) -> Run:
    """Runs a scenario once.

    Each turn starts after all streams finish the previous one, and includes its responses.
    """
    rng = random.Random(f"{seed} {scenario}")
    sizes = Workload(
        streams=scenario.streams,
        input_tokens=scenario.input_tokens,
        output_tokens=scenario.output_tokens,
        runs=1,
        seed=0,
    )

    def texts(length: int) -> Iterator[str]:
        return make_prompts(tokenizer, replace(sizes, input_tokens=length, seed=rng.getrandbits(32)))

    histories = [next(texts(scenario.system_tokens)) if scenario.system_tokens else ""] * scenario.streams
    questions, runs = texts(scenario.input_tokens), []
    for _ in range(scenario.turns):
        pairs = zip(histories, islice(questions, scenario.streams), strict=True)
        prompts = [f"{history} {text.lstrip()}" if history else text for history, text in pairs]
        # Generated text may have a different token count when it is encoded again, so it is not checked.
        run, answers = send(replace(sizes, input_tokens=None) if histories[0] else sizes, prompts)
        histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        runs.append(run)
    return Run(seconds=sum(run.seconds for run in runs), requests=[r for run in runs for r in run.requests])
