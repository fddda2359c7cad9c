"""Schedule, run, record. The engine has no thread of its own: whoever holds it steps it."""

import contextlib
import time
from collections import deque
from typing import Any, NamedTuple

from tgi_server.config.config import Config
from tgi_server.engine.dense import DenseScheduler
from tgi_server.engine.drafts import DraftingScheduler
from tgi_server.engine.guide import GrammarCompiler, GrammarMatcher
from tgi_server.engine.pipeline import PipelineScheduler
from tgi_server.engine.plugin import Plugin, RemoteCalls
from tgi_server.engine.recovery import Recovery
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.step import ChunkResult, Runner, Step
from tgi_server.engine.warmup import Warmup
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import MAX_BIASED_TOKENS, Request, Status, StepReport, Update


class _Flight(NamedTuple):
    step: Step
    ticket: Any
    failure: Exception | None


def _scheduler_type(plan: Plan) -> type[Scheduler]:
    if plan.model.uses_fallback:
        return DenseScheduler
    if plan.limits.draft_tokens:
        return DraftingScheduler
    return PipelineScheduler if plan.mesh.pipeline > 1 else Scheduler


class EngineCore:
    def __init__(
        self,
        config: Config,
        plan: Plan,
        runner: Runner,
        eos_ids: frozenset[int],
        steps_in_flight: int = 1,
        guides: GrammarCompiler | None = None,
    ) -> None:
        shapes = BucketManager(plan.buckets)
        self.plan = plan
        self.warmup = Warmup(shapes, runner, config.platform.warmup)
        self.guides = guides
        self.plugins: list[Plugin] = []
        self.scheduler = _scheduler_type(plan)(plan, shapes, eos_ids, config.cache.prefix_caching)
        self._shapes = shapes
        self._runner = runner
        self._recovery = Recovery(self.scheduler, runner, shapes)
        self._depth = steps_in_flight
        self._flights: deque[_Flight] = deque()
        self._padding_tokens = self._prefill_tokens = 0
        self._compilations_at_start = runner.compilations()

    @property
    def has_work(self) -> bool:
        return bool(self._flights or self.scheduler.running or self.scheduler.waiting)

    def remote_calls(self) -> RemoteCalls:
        return {name: call for plugin in self.plugins for name, call in plugin.remote_calls().items()}

    def make_guide(self, request: Request) -> GrammarMatcher | None:
        """Slow for a grammar, so a server calls it on another thread and passes the result to `add`."""
        if request.grammar is None:
            return None
        if self.guides is None:
            raise ValidationError("This engine takes no grammars: it runs with --disable-grammar-support.")
        return self.guides.guide(request)

    def add(
        self, request: Request, guide: GrammarMatcher | None = None, arrived_at: float | None = None
    ) -> None:
        """Refuses only what would harm other requests: the text layer has made the user's checks."""
        known = request.prompt_ids + request.generated_ids
        if not request.prompt_ids or min(known) < 0 or max(known) >= self.plan.model.vocab_size:
            raise ValidationError(f"A prompt needs token ids, each below {self.plan.model.vocab_size}.")
        if request.generated_ids and len(request.generated_ids) >= request.max_new_tokens:
            raise ValidationError("The request already has all the tokens that it asks for.")
        limit = self.plan.limits.max_total_tokens
        if len(request.prompt_ids) + max(request.max_new_tokens, 1) > limit:
            raise ValidationError(f"The prompt and the answer may have {limit} tokens in all.")
        biased = request.sampling.bias_ids
        if len(biased) > MAX_BIASED_TOKENS or not all(
            0 <= each < self.plan.model.vocab_size for each in biased
        ):
            raise ValidationError(f"At most {MAX_BIASED_TOKENS} of the model's tokens may have a bias.")
        for plugin in self.plugins:
            plugin.check(request)
        if not any(plugin.take(request) for plugin in self.plugins):
            self.scheduler.add(request, guide or self.make_guide(request), arrived_at)

    def cancel(self, request_id: int) -> None:
        self.scheduler.cancel(request_id)
        for plugin in self.plugins:
            plugin.cancel(request_id)

    def request_ids(self) -> list[int]:
        waiting = (sequence.request.id for sequence in self.scheduler.waiting)
        return [*self.scheduler.running, *waiting, *(each for one in self.plugins for each in one.held_ids())]

    def step(self) -> Update:
        """Fills the pipeline, and returns the results of its oldest step."""
        started = time.perf_counter()
        # A device that runs ahead may report one step's failure at another's.
        depth = 1 if self._recovery.is_wary else self._depth
        while len(self._flights) < depth and (step := self.scheduler.schedule()):
            self._flights.append(self._submit(step))
        if not self._flights:
            return Update(status=self.status())
        flight = self._flights.popleft()
        try:
            results = self._collect(flight)
        except Exception as error:
            self._discard_flights()
            outputs = self._recovery.after_failure(flight.step, error)
        else:
            outputs = self.scheduler.record(flight.step, results)
            self._recovery.after_success()
        for plugin in self.plugins:
            outputs = plugin.translate(outputs)
        self._padding_tokens += (padding := flight.step.padding_tokens)
        if flight.step.bucket.kind == "prefill":
            self._prefill_tokens += flight.step.bucket.tokens - padding
        report = StepReport(
            kind="prefill" if flight.step.bucket.kind == "prefill" else "decode",
            requests=len({chunk.request_id for chunk in flight.step.chunks}),
            seconds=time.perf_counter() - started,
        )
        return Update(status=self.status(), outputs=tuple(outputs), step=report)

    def status(self) -> Status:
        scheduler, pool = self.scheduler, self.scheduler.pool
        compilations = self._runner.compilations() - self._compilations_at_start
        status = Status(
            ready=self.warmup.ready,
            warmup_progress=self._shapes.progress,
            waiting=len(scheduler.waiting),
            running=len(scheduler.running),
            running_max_tokens=sum(
                len(sequence.request.prompt_ids) + sequence.request.max_new_tokens
                for sequence in scheduler.running.values()
            ),
            kv_cache_usage=1 - pool.available / pool.size,
            warmup_compilations=self.warmup.compilations,
            serving_compilations=compilations - self.warmup.compilations,
            cpu_fallbacks=self._runner.cpu_fallbacks(),
            padding_tokens=self._padding_tokens,
            prefix_hit_tokens=scheduler.prefix_hit_tokens,
            preemptions=scheduler.preemptions,
            draft_tokens=scheduler.draft_tokens,
            accepted_draft_tokens=scheduler.accepted_draft_tokens,
            prefill_tokens=self._prefill_tokens,
        )
        for plugin in self.plugins:
            status = plugin.report(status)
        return status

    def _submit(self, step: Step) -> _Flight:
        try:
            return _Flight(step, self._runner.submit(step), None)
        except Exception as error:
            return _Flight(step, None, error)

    def _collect(self, flight: _Flight) -> list[ChunkResult]:
        if flight.failure is not None:
            raise flight.failure
        return self._runner.collect(flight.ticket)

    def _discard_flights(self) -> None:
        """They built on the step that failed."""
        while self._flights:
            with contextlib.suppress(Exception):
                self._collect(self._flights.popleft())
