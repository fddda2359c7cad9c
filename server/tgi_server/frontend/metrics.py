"""Prometheus metrics: TGI's under their exact names, and ours for the plan and the cache."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric, SummaryMetricFamily
from prometheus_client.registry import Collector

from tgi_server.frontend.tenants import Tenant
from tgi_server.protocol.errors import (
    DeadlineError,
    OverloadedError,
    RequestError,
    TemplateError,
    ValidationError,
)
from tgi_server.protocol.messages import EngineInfo, Request, Status, Update

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
_BATCH_SIZES = range(1, 1025)
_TOKEN_BUCKETS = 100
_METHODS = ("prefill", "decode")
_FAILURES: tuple[tuple[type[BaseException], str], ...] = (
    (ValidationError, "validation"),
    (OverloadedError, "overloaded"),
    (TemplateError, "template"),
    (DeadlineError, "timeout"),
    (RequestError, "generation"),
)
_CLIENT_LEFT = "dropped"
_NEVER_HAPPENS = "incomplete"  # an answer ends with a reason or with an error
_CONCAT_REASONS = ("backpressure", "wait_exceeded", "chunking")

# prometheus_client appends `_total` to every counter and adds `_created` series. TGI does neither.
_TGI_COUNTER = re.compile(
    rb"\b(tgi_(?:request|batch|batch_inference)_(?:count|success|failure|concat))_total\b"
)
_CREATED_LINE = re.compile(rb"^(?:# \w+ )?\w+_created\b.*\n", re.MULTILINE)


class Timings(NamedTuple):
    """The seconds that one answer spent in each phase."""

    validation: float
    queue: float
    inference: float
    per_token: float

    @property
    def total(self) -> float:
        return self.validation + self.queue + self.inference


class RouterState(NamedTuple):
    """What the gauges need to know of the HTTP server."""

    is_ready: bool
    slots_taken: int
    slots: int
    held: int  # admitted, and waiting for an engine
    decode_replicas: int = 1  # replicas that are ready to decode


class EngineLoad(NamedTuple):
    running: int
    waiting: int
    kv_cache_usage: float


class _BulkSummary(Collector):
    """A summary that takes many observations at once: the library's takes two locks for each."""

    def __init__(self, name: str, text: str) -> None:
        self._name, self._text = name, text
        self._count = self._sum = 0

    def add(self, count: int, total: int) -> None:
        self._count += count
        self._sum += total

    def collect(self) -> list[SummaryMetricFamily]:
        return [SummaryMetricFamily(self._name, self._text, self._count, self._sum)]


class _TenantUsage(Collector):
    """Collects the usage metrics of the given tenants, with each one's name as a label."""

    _SERIES = (
        (CounterMetricFamily, "requests", "Requests for the model"),
        (CounterMetricFamily, "rate_limited", "Requests for the model that got 429"),
        (CounterMetricFamily, "prompt_tokens", "Prompt tokens, cached or not"),
        (CounterMetricFamily, "generated_tokens", "Tokens generated"),
        (GaugeMetricFamily, "running", "Answers in progress"),
    )

    def __init__(self, tenants: Sequence[Tenant]) -> None:
        self._tenants = tenants

    def collect(self) -> Iterator[Metric]:
        for kind, field, text in self._SERIES:
            family = kind(f"tgi_tenant_{field}", text, labels=["tenant"])
            for tenant in self._tenants:
                family.add_metric([tenant.name], getattr(tenant, field))
            yield family


class Metrics:
    """The front end's registry. It also holds the engines' metrics, which come with their updates."""

    def __init__(self, router_state: Callable[[], RouterState], replicas: int = 1) -> None:
        self._registry = CollectorRegistry()
        self.router_state = router_state  # the HTTP server replaces it with its own
        self.tokens = {"prefill": 0, "generated": 0, "pooling": 0}  # so far, for the log of throughput
        self._batch_size = 1
        self._statuses = [Status()] * replicas
        self._add_request_metrics()
        self._add_step_metrics()
        self._add_absent_stages()
        self._add_status_metrics()
        self._add_length_metrics(max_input_tokens=0, max_total_tokens=0)

    def render(self, tenants: Sequence[Tenant] = ()) -> bytes:
        """Returns the server's metrics, and the usage of the tenants that the reader may see."""
        text = generate_latest(self._registry) + (generate_latest(_TenantUsage(tenants)) if tenants else b"")
        return _TGI_COUNTER.sub(rb"\1", _CREATED_LINE.sub(b"", text))

    def set_limits(self, info: EngineInfo) -> None:
        """Rebuilds the histograms of token counts, whose buckets depend on the engine's limits."""
        self._batch_size = info.max_batch_size
        self._pool_tokens.set(info.max_batch_total_tokens)
        for histogram in (self._input_length, self._generated_tokens, self._max_new_tokens):
            self._registry.unregister(histogram)
        self._add_length_metrics(info.max_input_tokens, info.max_total_tokens)

    def count_requests(self, count: int) -> None:
        self._requests.inc(count)

    def count_failures(self, error: BaseException | None, count: int) -> None:
        label = next((label for kind, label in _FAILURES if isinstance(error, kind)), _CLIENT_LEFT)
        self._failures.labels(label).inc(count)

    @contextlib.contextmanager
    def counting_refusal(self) -> Iterator[None]:
        """Counts a refusal by the checks that come before a request is admitted, and so before it counts."""
        try:
            yield
        except RequestError as error:
            self.count_requests(1)
            self.count_failures(error, 1)
            raise

    def record_submission(self, request: Request) -> None:
        self._input_length.observe(len(request.prompt_ids))
        self._max_new_tokens.observe(request.max_new_tokens)

    def record_first_token(self, seconds: float) -> None:
        self._first_token.observe(seconds)

    def record_success(self, timings: Timings, generated_tokens: int) -> None:
        self._successes.inc()
        self._generated_tokens.observe(generated_tokens)
        for field, histogram in self._durations.items():
            histogram.observe(getattr(timings, field))

    def record_pooling(self, task: str, inputs: int, tokens: int, seconds: float) -> None:
        """Keeps a pooling request out of the histograms of generation, whose latencies it would hide."""
        self._successes.inc()
        self._pooled_inputs.labels(task).inc(inputs)
        self._pooled_tokens.labels(task).inc(tokens)
        self._pooling_duration.labels(task).observe(seconds)

    def record_update(self, update: Update, replica: int = 0) -> None:
        before, self._statuses[replica] = self._statuses[replica], update.status
        for field, counter in self._engine_counters[replica].items():
            if (increase := getattr(update.status, field) - getattr(before, field)) > 0:
                counter.inc(increase)
        self.tokens["prefill"] += max(update.status.prefill_tokens - before.prefill_tokens, 0)
        if (step := update.step) is None:
            return
        failed = any(output.error is not None for output in update.outputs)
        self._steps.labels(step.kind).inc()
        (self._failed_steps if failed else self._successful_steps).labels(step.kind).inc()
        for histogram in self._step_durations:
            histogram.labels(step.kind).observe(step.seconds)
        if step.kind == "prefill":
            self._prefill_size.observe(step.requests)
            if update.status.running > step.requests:
                self._concats.labels("chunking").inc()
        request_ids = [output.request_id for output in update.outputs if output.token is not None]
        self._skipped_tokens.add(count := len(set(request_ids)), len(request_ids) - count)
        self._generated_by[replica].inc(len(request_ids))
        self.tokens["generated"] += len(request_ids)

    def engine_load(self) -> EngineLoad:
        waiting = self._total("waiting") + self.router_state().held
        return EngineLoad(int(self._total("running")), int(waiting), self._mean("kv_cache_usage"))

    def count_engine_loss(self) -> None:
        self._engine_losses.inc()

    def forget_engine(self, replica: int = 0) -> None:
        """Resets a lost engine's gauges. Its successor's counters start from zero."""
        self._statuses[replica] = Status()

    def _load(self) -> float:
        """Returns the demand on batch slots or the KV cache, whichever is higher. Past 1, requests wait."""
        state, running = self.router_state(), self._total("running")
        cache = self._mean("kv_cache_usage") * (running + self._total("waiting")) / max(running, 1)
        return max(
            state.slots_taken / min(state.slots, self._batch_size * max(state.decode_replicas, 1)), cache
        )

    def _total(self, field: str) -> float:
        return sum(getattr(status, field) for status in self._statuses)

    def _mean(self, field: str) -> float:
        return self._total(field) / len(self._statuses)

    def _add_request_metrics(self) -> None:
        self._requests = self._counter("request_count", "Prompts received")
        self._successes = self._counter("request_success", "Prompts answered to their end")
        self._failures = self._counter("request_failure", "Prompts refused, failed or dropped", "err")
        for label in (*(label for _, label in _FAILURES), _CLIENT_LEFT, _NEVER_HAPPENS):
            self._failures.labels(label)
        self._first_token = self._histogram("request_time_to_first_token", "Seconds to the first token")
        self._durations = {
            "total": self._histogram("request_duration", "Seconds from arrival to the last token"),
            "validation": self._histogram("request_validation_duration", "Seconds to tokenize and validate"),
            "queue": self._histogram("request_queue_duration", "Seconds before the first step"),
            "inference": self._histogram("request_inference_duration", "Seconds from the first step on"),
            "per_token": self._histogram("request_mean_time_per_token_duration", "Mean seconds for a token"),
        }
        self._pooled_inputs = self._counter("pooling_inputs_total", "Texts or pairs answered", "task")
        self._pooled_tokens = self._counter("pooling_tokens_total", "Tokens of those texts or pairs", "task")
        self._pooling_duration = self._histogram("pooling_request_duration", "Seconds for a request", "task")

    def _add_step_metrics(self) -> None:
        self._steps = self._counter("batch_inference_count", "Engine steps", "method")
        self._successful_steps = self._counter(
            "batch_inference_success", "Steps that failed no request", "method"
        )
        self._failed_steps = self._counter("batch_inference_failure", "Steps that failed a request", "method")
        self._step_durations = [
            self._histogram(name, "Seconds for a step", "method")
            for name in ("batch_inference_duration", "batch_forward_duration")
        ]
        self._prefill_size = self._histogram("batch_next_size", "Requests in a prefill", buckets=_BATCH_SIZES)
        for metric in (self._steps, self._successful_steps, self._failed_steps, *self._step_durations):
            for method in _METHODS:
                metric.labels(method)
        self._concats = self._counter("batch_concat", "Prefills beside other running requests", "reason")
        for reason in _CONCAT_REASONS:
            self._concats.labels(reason)
        self._skipped_tokens = _BulkSummary(
            "tgi_request_skipped_tokens", "A request's tokens in a step, less one"
        )
        self._registry.register(self._skipped_tokens)

    def _add_absent_stages(self) -> None:
        """Adds empty series for the stages that only TGI has, as its dashboards ask for them."""
        for stage, methods in (("decode", _METHODS), ("filter", _METHODS), ("concat", ("decode",))):
            histogram = self._histogram(
                f"batch_{stage}_duration", "Empty: a step has no such stage", "method"
            )
            for method in methods:
                histogram.labels(method)

    def _add_status_metrics(self) -> None:
        self._pool_tokens = self._gauge("batch_max_total_tokens", "Tokens that the KV cache holds")
        self._gauge("ready", "1 when /ready answers 200").set_function(lambda: self.router_state().is_ready)
        self._gauge("load", "Demand as a share of capacity").set_function(self._load)
        self._gauge("queue_size", "Requests waiting").set_function(lambda: self.engine_load().waiting)
        self._engine_losses = self._counter("engine_restarts_total", "Engines that died or stalled")
        self._status_gauge("batch_current_size", "Requests running", "running")
        self._status_gauge(
            "batch_current_max_tokens", "Tokens that running requests may grow to", "running_max_tokens"
        )
        self._status_gauge("kv_cache_usage", "Share of the KV cache that requests hold", "kv_cache_usage")
        self._status_gauge("warmup_progress", "Share of the planned buckets that is warm", "warmup_progress")
        compilations = self._counter("compilations_total", "Programs compiled", "phase")
        counters = {
            "warmup_compilations": compilations.labels("warmup"),
            "serving_compilations": compilations.labels("serving"),
            "cpu_fallbacks": self._counter("cpu_fallbacks_total", "Operators that the card ran on the host"),
            "padding_tokens": self._counter("padding_tokens_total", "Tokens computed only to fill a bucket"),
            "prefix_hit_tokens": self._counter("prefix_cache_hit_tokens_total", "Tokens found in the cache"),
            "preemptions": self._counter(
                "preemptions_total", "Requests paused for lack of memory, or for another tenant"
            ),
            "draft_tokens": self._counter("draft_tokens_total", "Draft tokens proposed"),
            "accepted_draft_tokens": self._counter("accepted_draft_tokens_total", "Draft tokens accepted"),
            "host_saved_blocks": self._counter(
                "kv_offload_saved_blocks_total", "KV cache blocks copied to host memory"
            ),
            "host_loaded_blocks": self._counter(
                "kv_offload_loaded_blocks_total", "KV cache blocks copied back from host memory"
            ),
            "imported_blocks": self._counter(
                "handover_blocks_total", "KV cache blocks received from a prefill replica"
            ),
            "recomputed_blocks": self._counter(
                "handover_recomputed_blocks_total", "KV cache blocks computed again after a failed transfer"
            ),
        }
        replicas = range(len(self._statuses))
        prefill = self._counter("replica_prefill_tokens_total", "Tokens computed in prefill steps", "replica")
        generated = self._counter("replica_generated_tokens_total", "Tokens generated", "replica")
        self._generated_by = [generated.labels(replica) for replica in replicas]
        self._engine_counters = [
            counters | {"prefill_tokens": prefill.labels(replica)} for replica in replicas
        ]

    def _add_length_metrics(self, max_input_tokens: int, max_total_tokens: int) -> None:
        inputs, totals = _equal_steps(max_input_tokens), _equal_steps(max_total_tokens)
        self._input_length = self._histogram("request_input_length", "Prompt tokens", buckets=inputs)
        self._generated_tokens = self._histogram("request_generated_tokens", "Answer tokens", buckets=totals)
        self._max_new_tokens = self._histogram("request_max_new_tokens", "Tokens asked for", buckets=totals)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"tgi_{name}", text, labels, registry=self._registry)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(f"tgi_{name}", text, registry=self._registry)

    def _status_gauge(self, name: str, text: str, field: str) -> None:
        # Over the replicas, fractions are averaged and counts are added.
        combine = self._mean if isinstance(getattr(Status(), field), float) else self._total
        self._gauge(name, text).set_function(lambda: combine(field))

    def _histogram(self, name: str, text: str, *labels: str, buckets: Sequence[float] = ()) -> Histogram:
        return Histogram(f"tgi_{name}", text, labels, registry=self._registry, buckets=buckets or _SECONDS)


def _equal_steps(limit: int) -> list[float]:
    return sorted({limit * step / _TOKEN_BUCKETS for step in range(1, _TOKEN_BUCKETS + 1)})
