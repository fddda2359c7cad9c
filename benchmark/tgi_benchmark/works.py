"""The work that `peers` gives every server, and how it is sent."""

import random
from collections.abc import Callable, Iterator
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace
from tokenizers import Tokenizer

from tgi_benchmark.prompts import make_prompts
from tgi_benchmark.results import Run, Workload

# Sends all the prompts at once, and returns the run with the answers' texts.
Sender = Callable[[Workload, list[str]], tuple[Run, list[str]]]


class Work(NamedTuple):
    streams: int
    input_tokens: int  # of each turn
    output_tokens: int
    turns: int = 1
    system_tokens: int = 0  # the same for every stream

    def __str__(self) -> str:
        kind = f"chats of {self.turns} turns, {self.system_tokens} shared" if self.turns > 1 else "streams"
        name = "1 stream" if self.streams == self.turns == 1 else f"{self.streams} {kind}"
        return f"{name}, {self.input_tokens} in, {self.output_tokens} out"

    @property
    def longest(self) -> int:
        return self.system_tokens + self.turns * (self.input_tokens + self.output_tokens)


WORKS = {
    "single": Work(1, 128, 128),
    "batch": Work(16, 128, 128),
    "prompts": Work(8, 1024, 32),
    "chats": Work(16, 32, 32, turns=4, system_tokens=512),
}
WARM_UP = Work(16, 16, 4)


def send_work(send: Sender, work: Work, tokenizer: Tokenizer, seed: str) -> Run:
    """Each turn starts when all have finished the last, and repeats the server's own answers."""
    chance = random.Random(f"{seed} {work}")
    sizes = Workload(
        streams=work.streams, input_tokens=work.input_tokens, output_tokens=work.output_tokens, runs=1, seed=0
    )

    def texts(length: int) -> Iterator[str]:
        return make_prompts(tokenizer, replace(sizes, input_tokens=length, seed=chance.getrandbits(32)))

    histories = [next(texts(work.system_tokens)) if work.system_tokens else ""] * work.streams
    questions, runs = texts(work.input_tokens), []
    for _ in range(work.turns):
        pairs = zip(histories, islice(questions, work.streams), strict=True)
        prompts = [f"{history} {text.lstrip()}" if history else text for history, text in pairs]
        # An answer need not have as many tokens once it is read again.
        run, answers = send(replace(sizes, input_tokens=None) if histories[0] else sizes, prompts)
        histories = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        runs.append(run)
    return Run(seconds=sum(run.seconds for run in runs), requests=[r for run in runs for r in run.requests])
