"""The engine core: schedule a step, run it on the executor, and record its results."""

import contextlib
import time
from collections import deque
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_server.config.config import Config
from tgi_server.engine.beams import BeamSearch
from tgi_server.engine.bucket_stats import BucketStats
from tgi_server.engine.interfaces import Executor
from tgi_server.engine.kv_cache.connector import KVConnector, RemoteKVConnector
from tgi_server.engine.kv_cache.manager import KVCacheManager
from tgi_server.engine.kv_cache.offloading import OffloadingConnector
from tgi_server.engine.lora_manager import LoRAManager
from tgi_server.engine.pooling import PoolingScheduler
from tgi_server.engine.recovery import StepRecovery
from tgi_server.engine.scheduler import Scheduler
from tgi_server.engine.speculation.draft_model import DraftModelProposer
from tgi_server.engine.speculation.ngram import NgramProposer
from tgi_server.engine.speculation.proposer import Proposer
from tgi_server.engine.speculation.speculator import Speculator
from tgi_server.engine.step import ChunkResult, Step
from tgi_server.engine.structured_output import GrammarCompiler, GrammarMatcher
from tgi_server.engine.training import TrainingScheduler
from tgi_server.engine.warmup import Warmup
from tgi_server.planner.bucket_manager import BucketManager
from tgi_server.planner.planner import Plan
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import MAX_BIASED_TOKENS, EngineInfo, Request, Status, StepReport, Update


class _InFlight(NamedTuple):
    """A submitted step, with the executor's handle or with the error that submitting raised."""

    step: Step
    handle: Any
    error: Exception | None = None


class EngineCore:
    """One replica's engine. It has no thread of its own: its owner calls `step`."""

    def __init__(
        self,
        config: Config,
        plan: Plan,
        info: EngineInfo,
        executor: Executor,
        grammars: GrammarCompiler | None = None,
        bucket_stats: BucketStats | None = None,
    ) -> None:
        limits, eos_ids = plan.limits, frozenset(info.tokenizer.eos_ids)
        self.config = config
        self.plan = plan
        self.info = info
        self.executor = executor
        self.grammars = grammars
        self._bucket_stats = bucket_stats
        self._buckets = BucketManager(plan)
        self.warmup = Warmup(self._buckets, executor, config.platform.warmup, plan.pooling)
        self.lora = LoRAManager(plan.model.adapters, executor)
        self.kv_cache = KVCacheManager(plan, config.cache.prefix_caching)
        self.remote_connector: RemoteKVConnector | None = None  # the engine's RPC server carries its blocks
        self._host_connector: OffloadingConnector | None = None
        if plan.parallel.prefill_replicas:
            layout = repr((info.model_sha, plan.device.attends_in_place, plan.device.cache_dtype))
            self.remote_connector = RemoteKVConnector(self.kv_cache, executor, limits, layout)
        elif plan.host_tier.bytes:
            self._host_connector = OffloadingConnector(self.kv_cache, executor, limits)
        self.connector: KVConnector | None = self.remote_connector or self._host_connector
        self.speculator: Speculator | None = None
        if limits.draft_tokens:
            proposer: Proposer = NgramProposer()
            if plan.model.draft is not None:
                proposer = DraftModelProposer(plan, self._buckets, executor, config.cache.prefix_caching)
            self.speculator = Speculator(plan, self._buckets, self.kv_cache, proposer, eos_ids)
        self.scheduler = Scheduler(
            plan,
            self._buckets,
            self.kv_cache,
            eos_ids,
            steps_in_flight=executor.steps_in_flight,
            connector=self.connector,
            lora=self.lora,
            encoder_budget=executor.encoder_budget,
            speculator=self.speculator,
        )
        self.training: TrainingScheduler | None = None
        if config.training.fine_tuning:
            self.training = TrainingScheduler(config, self.scheduler, executor, self.warmup)
        self.pooling = PoolingScheduler(plan.pooling, executor)
        self._beam_search = BeamSearch(self.scheduler, eos_ids)
        self._recovery = StepRecovery(self.scheduler, executor, self._buckets)
        self._in_flight: deque[_InFlight] = deque()
        self.last_step: Step | None = None  # the one that the latest update reports
        self._padding_tokens = self._prefill_tokens = 0
        self._compilations_at_start = executor.compilations()

    @property
    def has_work(self) -> bool:
        return self._is_generating or bool(self.pooling.waiting)

    @property
    def _is_generating(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    def compile_grammar(self, request: Request) -> GrammarMatcher | None:
        """Returns the request's matcher. It is slow, so a server calls it on another thread before `add`."""
        if request.grammar is None:
            return None
        if self.grammars is None:
            raise ValidationError("This engine takes no grammars: it runs with --disable-grammar-support.")
        return self.grammars.compile(request)

    def add(
        self, request: Request, matcher: GrammarMatcher | None = None, arrived_at: float | None = None
    ) -> None:
        if request.pooling is not None:
            self.pooling.add(request, request.pooling, arrived_at)
            return
        self._check(request)
        if request.beams is not None:
            self._beam_search.add(request, request.beams)
        else:
            self.scheduler.add(request, matcher or self.compile_grammar(request), arrived_at)

    def cancel(self, request_id: int) -> None:
        self.scheduler.requests.cancel(request_id)
        self._beam_search.cancel(request_id)
        self.pooling.cancel(request_id)

    def request_ids(self) -> list[int]:
        """Returns the ids of all the requests for which the engine holds anything."""
        waiting = (sequence.request.id for sequence in self.scheduler.waiting)
        return [
            *self.scheduler.running,
            *waiting,
            *self.kv_cache.retained,
            *self._beam_search.searches,
            *self.pooling.waiting,
        ]

    def drop_adapter(self, version: str) -> None:
        """Removes an adapter and its requests, whose cancellations may still be on their way."""
        for sequence in (*self.scheduler.running.values(), *self.scheduler.waiting):
            if sequence.request.adapter == version:
                self.scheduler.requests.cancel(sequence.request.id)
        self.lora.files.pop(version, None)

    def step(self) -> Update:
        """Submits as many steps as may be in flight, and returns the results of the oldest.

        If it is the pooling models' turn, it runs a step of theirs instead.
        """
        started = time.perf_counter()
        if self.pooling.is_due:
            return self._pool(started)
        for sequence in self.connector.continue_loads() if self.connector else ():
            self.scheduler.requests.preempt(sequence)
        self._submit_steps()
        if not self._in_flight:
            return self._pool(started) if self.pooling.waiting else Update(status=self.status())
        step = self.last_step = (oldest := self._in_flight.popleft()).step
        try:
            results = self._collect(oldest)
        except Exception as error:
            self._discard_steps_in_flight()
            outputs = self._recovery.after_failure(step, error)
        else:
            outputs = self.scheduler.record(step, results)
            self._recovery.after_success()
            self._sample_deferred_step()
            if self.speculator is not None and step.bucket.kind == "decode":
                self.speculator.record(step, outputs, time.perf_counter() - started)
        self._padding_tokens += (padding := step.padding_tokens)
        if step.bucket.kind == "prefill":
            self._prefill_tokens += step.bucket.tokens - padding - step.decode_rows
        outputs = self._beam_search.process_outputs(outputs)
        report = StepReport(
            kind="prefill" if step.bucket.kind == "prefill" else "decode",
            requests=len({chunk.request_id for chunk in step.chunks}) - step.decode_rows,
            seconds=time.perf_counter() - started,
        )
        update = Update(status=self.status(), outputs=tuple(outputs), step=report)
        if self.training is not None:
            self.training.after_step(update)
        return update

    def _pool(self, started: float) -> Update:
        outputs = self.pooling.step(shares_device=self._is_generating)
        report = StepReport(kind="prefill", requests=len(outputs), seconds=time.perf_counter() - started)
        return Update(status=self.status(), outputs=tuple(outputs), step=report)

    def status(self) -> Status:
        scheduler, remote, host = self.scheduler, self.remote_connector, self._host_connector
        compilations = self.executor.compilations() - self._compilations_at_start
        return Status(
            ready=self.warmup.ready,
            warmup_progress=self.warmup.progress,
            waiting=len(scheduler.waiting) + len(self.pooling.waiting),
            running=len(scheduler.running),
            running_max_tokens=sum([sequence.max_length for sequence in scheduler.running.values()]),
            kv_cache_usage=self.kv_cache.usage,
            warmup_compilations=self.warmup.compilations,
            serving_compilations=compilations - self.warmup.compilations,
            cpu_fallbacks=self.executor.cpu_fallbacks(),
            padding_tokens=self._padding_tokens + self.pooling.padding_tokens,
            prefix_hit_tokens=scheduler.requests.prefix_hit_tokens,
            preemptions=scheduler.requests.preemptions,
            draft_tokens=scheduler.draft_tokens,
            accepted_draft_tokens=scheduler.accepted_draft_tokens,
            prefill_tokens=self._prefill_tokens,
            imported_blocks=remote.loaded_blocks if remote else 0,
            recomputed_blocks=remote.recomputed_blocks if remote else 0,
            host_saved_blocks=host.saved_blocks if host else 0,
            host_loaded_blocks=host.loaded_blocks if host else 0,
        )

    def _check(self, request: Request) -> None:
        """Refuses only what would harm other requests. The front end has made the user's checks."""
        if not self.plan.generates:
            raise ValidationError("This engine's model generates no text.")
        vocab_size, max_tokens = self.plan.model.vocab_size, self.plan.limits.max_total_tokens
        known, biased = request.prompt_ids + request.generated_ids, request.sampling.bias_ids
        if not request.prompt_ids or min(known) < 0 or max(known) >= vocab_size:
            raise ValidationError(f"A prompt needs token ids, each below {vocab_size}.")
        if request.generated_ids and len(request.generated_ids) >= request.max_new_tokens:
            raise ValidationError("The request already has all the tokens that it asks for.")
        if len(request.prompt_ids) + max(request.max_new_tokens, 1) > max_tokens:
            raise ValidationError(f"The prompt and the answer may have {max_tokens} tokens in all.")
        if len(biased) > MAX_BIASED_TOKENS or not all(0 <= token_id < vocab_size for token_id in biased):
            raise ValidationError(f"At most {MAX_BIASED_TOKENS} of the model's tokens may have a bias.")
        if request.adapter and request.adapter not in self.lora.files:
            raise ValidationError("Its adapter could not be loaded again after the engine's restart.")

    def _submit_steps(self) -> None:
        # A forward pass overwrites the hidden states, so none may follow a step that is yet to sample.
        while not (self._in_flight and self._in_flight[-1].step.defers_sampling):
            if (step := self.scheduler.schedule()) is None:
                return
            if self.connector is not None:
                self.connector.before_step(step)
            if self._bucket_stats is not None:
                self._bucket_stats.count(step)
            if self.training is not None and self.training.share_pass(step):
                step = replace(step, shares_training_pass=True)
            try:
                self._in_flight.append(_InFlight(step, self.executor.submit(step)))
            except Exception as error:
                self._in_flight.append(_InFlight(step, None, error))
                if self.training is not None and step.shares_training_pass:
                    self.training.fail(error)  # the requests are tried again, without the job

    def _sample_deferred_step(self) -> None:
        """Starts the sampling of a deferred step as soon as all the tokens before it are known."""
        if not (self._in_flight and self._in_flight[0].step.defers_sampling):
            return
        step, handle, error = self._in_flight.popleft()
        step = self.scheduler.complete_deferred(step)
        try:
            if error is None:
                self.executor.sample(step)
        except Exception as sampling_error:
            error = sampling_error
        self._in_flight.append(_InFlight(step, handle, error))

    def _collect(self, in_flight: _InFlight) -> list[ChunkResult]:
        if in_flight.error is not None:
            raise in_flight.error
        return self.executor.collect(in_flight.handle)

    def _discard_steps_in_flight(self) -> None:
        """Waits for the steps that built on a failed one, and drops their results."""
        while self._in_flight:
            with contextlib.suppress(Exception):
                self._collect(self._in_flight.popleft())
