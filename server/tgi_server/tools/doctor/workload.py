"""The requests that doctor makes of a warm engine, sized to its limits."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_server.engine.core import EngineCore
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.limits import Limits
from tgi_server.protocol.messages import Request, Sampling, StepKind

_PROSE = (
    "A lock lifts a boat from one stretch of a canal to the next. The keeper shuts the lower gates, opens "
    "the sluices, and waits while some 300 tonnes of water fill the chamber. Early builders lined it with "
    "oak; later ones preferred brick, which outlasted the trade that paid for it. Coal went by rail after "
    "1850, and many canals silted up. Today volunteers dig them out again, mostly on wet Sundays, and ask "
    "each other the same question: where does the water at the very top come from?"
)
_NEW_TOKENS = 16
# The reference runs on the CPU, so the prompts that it must read are kept short.
_LONGEST_COMPARED = 320
# Gaudi's sine and cosine may be wrong beyond this position. One more prompt ends a little after it.
FAR_POSITION = 8192
FAR_PROMPT_TOKENS = FAR_POSITION + 64
_CUE_TOKENS = 12
_SAMPLINGS = (
    Sampling(),
    Sampling(temperature=0.8, top_p=0.9, seed=1),
    Sampling(repetition_penalty=1.2, frequency_penalty=0.5),
    Sampling(temperature=1.1, top_k=40, typical_p=0.9, seed=2),
)


class Transcript(NamedTuple):
    prompt_ids: tuple[int, ...]
    answer_ids: tuple[int, ...]


class TimedStep(NamedTuple):
    bucket: Bucket
    sample_rows: int
    requests: int
    seconds: float


class Run(NamedTuple):
    transcripts: list[Transcript]
    steps: list[TimedStep]

    def seconds(self, kind: StepKind) -> float:
        return sum(step.seconds for step in self.steps if step.bucket.kind == kind)

    @property
    def decoded_tokens(self) -> int:
        return sum(step.requests for step in self.steps if step.bucket.kind == "decode")


def admits_far_prompt(limits: Limits) -> bool:
    return min(limits.max_input_tokens, limits.max_total_tokens - _NEW_TOKENS) >= FAR_PROMPT_TOKENS


def prose_ids(tokenizer: Any, vocab_size: int) -> list[int]:
    return [token_id % vocab_size for token_id in tokenizer.encode(_PROSE)]


class Workload:
    """Runs requests on an engine. Each run has its own cache salt, or it would only hit the prefix cache."""

    def __init__(self, engine: EngineCore, prose: Sequence[int], max_top_n_tokens: int) -> None:
        self.requests = 0
        self.errors: list[str] = []
        self._engine = engine
        self._prose = prose
        self._max_top_n_tokens = max_top_n_tokens
        self._limits = limits = engine.plan.limits
        self._new_tokens = min(_NEW_TOKENS, limits.max_total_tokens // 2)
        self._longest = min(limits.max_input_tokens, limits.max_total_tokens - self._new_tokens)
        # These end within a block, just before a block's end, just past it, and after several blocks.
        lengths = (5, limits.block_size - 3, limits.block_size + 2, max(2 * limits.block_size + 9, 100))
        self._compared = [
            self._prompt(min(n, _LONGEST_COMPARED), variant) for variant, n in enumerate(lengths)
        ]

    def alone(self) -> Run:
        runs = [self._run([self._request(prompt, "alone")]) for prompt in self._compared]
        return Run([run.transcripts[0] for run in runs], [step for run in runs for step in run.steps])

    def batched(self) -> Run:
        """Runs the compared prompts together. One more hits the prefix cache, to check a chunked prefill."""
        fresh = [self._request(prompt, "batched") for prompt in self._compared]
        return self._run([*fresh, self._request(self._compared[-1], "alone")])

    def long_prompt(self) -> Run:
        """Prefills a prompt of two chunks, if the limits admit one that long."""
        length = self._limits.max_batch_prefill_tokens + self._limits.block_size
        return self._run([replace(self._request(self._prompt(length, 0), "long"), max_new_tokens=1)])

    def far(self) -> Run:
        """Runs a prompt that ends beyond `FAR_POSITION`, with words that only its very start continues."""
        half = len(self._prose) // 2
        opening, cue = self._prose[:half], self._prose[1:_CUE_TOKENS]
        filler = itertools.islice(itertools.cycle(self._prose[half:]), FAR_PROMPT_TOKENS - half - len(cue))
        return self._run([self._request((*opening, *filler, *cue), "far")])

    def full_batch(self) -> Run:
        return self._run(self._batch("full"))

    def mixed(self) -> Run:
        """Uses every stage of the sampler, in a batch that shrinks through the smaller buckets."""
        requests = [
            replace(
                request,
                max_new_tokens=1 + row % self._new_tokens,
                sampling=_SAMPLINGS[(row + 1) % len(_SAMPLINGS)],
                top_n_tokens=min(row % 3, self._max_top_n_tokens),
                score_prompt=row == 1,
            )
            for row, request in enumerate(self._batch("mixed", at_least=len(_SAMPLINGS)))
        ]
        return self._run(requests)

    def _batch(self, salt: str, at_least: int = 1) -> list[Request]:
        rows = range(max(self._limits.max_batch_size, at_least))
        return [self._request(self._prompt(3 + row % 5, row), salt) for row in rows]

    def _prompt(self, length: int, variant: int) -> tuple[int, ...]:
        """Returns a prompt. Every variant keeps the first token, which may be the model's BOS."""
        rest = itertools.islice(itertools.cycle(self._prose[1:]), 13 * variant, None)
        return (self._prose[0], *itertools.islice(rest, min(length, self._longest) - 1))

    def _request(self, prompt: tuple[int, ...], salt: str) -> Request:
        self.requests += 1
        return Request(
            id=self.requests,
            prompt_ids=prompt,
            max_new_tokens=self._new_tokens,
            ignore_eos=True,
            cache_salt=salt,
        )

    def _run(self, requests: Sequence[Request]) -> Run:
        answers, steps = defaultdict(list), []
        for request in requests:
            self._engine.add(request)
        while self._engine.has_work:
            update = self._engine.step()
            if (report := update.step) is not None and (step := self._engine.last_step) is not None:
                steps.append(TimedStep(step.bucket, step.sample_rows, report.requests, report.seconds))
            for output in update.outputs:
                if output.error is not None:
                    self.errors.append(output.error)
                elif output.token is not None:
                    answers[output.request_id].append(output.token.id)
        return Run([Transcript(each.prompt_ids, tuple(answers[each.id])) for each in requests], steps)
