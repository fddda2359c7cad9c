"""Measures speculative decoding's acceptance and speed, beside an engine without it.

The engines take steps in turn, the one with the fewest tokens first, so that a drift in the machine's speed
favours none.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, islice
from typing import Any, NamedTuple

import transformers
from msgspec.structs import replace

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Figures, Workload
from tgi_benchmark.seeded_models import open_engine
from tgi_server.engine.core import EngineCore
from tgi_server.protocol.messages import Request, Sampling

# Acceptance depends on the text, so these are real requests, of several kinds.
DEFAULT_PROMPTS = (
    "Write a Python function that merges two sorted lists, with a docstring and an example.",
    "Explain to a child why the sky is blue and why sunsets are red.",
    "A train covers 180 km in 2.5 hours. How far does it get in 4 hours? Work it out step by step.",
    "Write a polite email that asks a landlord to repair a broken heater.",
    "List the planets of the solar system in order, with one fact about each.",
    "Write a short story about a lighthouse keeper who finds a letter.",
)
_PLAIN = "No speculation"


class Speculation(NamedTuple):
    """What to measure. Without a draft model, the drafts come from n-gram lookup."""

    draft_model: str | None
    draft_tokens: int
    temperature: float


class _Tally:
    """What one engine did with one setting of the count."""

    def __init__(self) -> None:
        self.answers: defaultdict[int, list[int]] = defaultdict(list)
        self.seconds = 0.0
        self.tokens = self.drafts = self.accepted = 0

    def step(self, engine: EngineCore) -> None:
        before, update = engine.status(), engine.step()
        self.seconds += update.step.seconds if update.step else 0
        self.drafts += update.status.draft_tokens - before.draft_tokens
        self.accepted += update.status.accepted_draft_tokens - before.accepted_draft_tokens
        for output in update.outputs:
            if output.token is None:
                raise BenchmarkError(f"A request failed: {output.error}")
            self.answers[output.request_id].append(output.token.id)
            self.tokens += 1

    def figures(self, plain: "_Tally") -> dict[str, float]:
        same = sum(answer == plain.answers[number] for number, answer in self.answers.items())
        return {
            "Tokens/s": self.tokens / self.seconds,
            "Speed over plain": self.tokens / self.seconds * plain.seconds / plain.tokens,
            "Draft tokens": self.drafts,
            "Accepted, %": 100 * self.accepted / max(self.drafts, 1),
            "Same answers, %": 100 * same / len(self.answers),
        }


def measure_speculation(
    model_id: str, speculation: Speculation, texts: Sequence[str], workload: Workload
) -> Figures:
    """Returns a table for the adaptive count, one for the full count, and one for a count of none."""
    prompts = _tokenize(model_id, list(islice(cycle(texts), workload.runs * workload.streams)))
    engines = _open_engines(model_id, speculation, replace(workload, input_tokens=max(map(len, prompts))))
    requests = [
        Request(
            id=number,
            prompt_ids=prompt,
            max_new_tokens=workload.output_tokens,
            sampling=Sampling(temperature=speculation.temperature, seed=(workload.seed + number) % 2**64),
        )
        for number, prompt in enumerate(prompts)
    ]
    counts = {
        "The adaptive count": None,
        f"Held at {speculation.draft_tokens}": speculation.draft_tokens,
        "Held at none": 0,
    }
    figures = {}
    for title, count in counts.items():
        tallies = {name: _Tally() for name in engines}
        for engine in engines.values():
            if engine.speculator is not None:
                engine.speculator.fixed_count = count
        for start in range(0, len(requests), workload.streams):
            _run(engines, tallies, requests[start : start + workload.streams])
        figures[title] = {name: tally.figures(tallies[_PLAIN]) for name, tally in tallies.items()}
    return figures


def _tokenize(model_id: str, texts: list[str]) -> list[tuple[int, ...]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_id)
    if tokenizer.chat_template is None:
        return [tuple(tokenizer.encode(text)) for text in texts]
    chats = [[{"role": "user", "content": text}] for text in texts]
    rendered = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    return [tuple(tokenizer.encode(text, add_special_tokens=False)) for text in rendered]


def _open_engines(model_id: str, speculation: Speculation, workload: Workload) -> dict[str, EngineCore]:
    def open_warm(**settings: Any) -> EngineCore:
        # Each table has the same prompts.
        engine = open_engine(model_id, workload, prefix_caching=False, **settings)
        plan = engine.plan
        for bucket in plan.buckets.decode[:1] if plan.device.attends_in_place else plan.buckets.all:
            engine.executor.warm_up(bucket)
        return engine

    engines = {_PLAIN: open_warm()}
    drafting = {"speculate": speculation.draft_tokens, "draft_model": speculation.draft_model}
    if speculation.draft_model is None:
        return engines | {"N-gram lookup": open_warm(**drafting)}
    engines[f"Draft in {engines[_PLAIN].plan.device.dtype}"] = open_warm(**drafting)
    if engines[_PLAIN].plan.device.attends_in_place:  # only the CPU's kernels round weights to int4
        engines["Draft in int4"] = open_warm(**drafting, draft_quantize="int4")
    return engines


def _run(engines: dict[str, EngineCore], tallies: dict[str, _Tally], requests: list[Request]) -> None:
    for engine in engines.values():
        for request in requests:
            engine.add(request)
    while busy := [name for name, engine in engines.items() if engine.has_work]:
        name = min(busy, key=lambda each: tallies[each].tokens)
        tallies[name].step(engines[name])
