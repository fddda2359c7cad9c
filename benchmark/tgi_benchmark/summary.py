"""Computes throughput and latency statistics from the records of requests."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from tgi_benchmark.results import Comparison, Distribution, Measurement, Request, Run, Summary, Workload


def summarize(warmups: Sequence[Run], runs: Sequence[Run], workload: Workload | None = None) -> Summary:
    """Summarizes runs. A failed request adds its time but no tokens or latencies, and misses every target."""
    requests = [request for run in runs for request in run.requests]
    answered = [request for request in requests if not request.error]
    seconds = sum(run.seconds for run in runs)
    good = None
    if workload and (workload.max_first_token_ms or workload.max_between_tokens_ms):
        good = sum(_meets_target(request, workload) for request in answered)
    every_run = [*warmups, *runs]
    return Summary(
        requests=sum(len(run.requests) for run in every_run),
        failed_requests=count_failures(every_run).total(),
        output_tokens_per_second=sum(request.output_tokens or 0 for request in answered) / seconds,
        time_to_first_token_ms=distribution(latencies(runs, first_token_ms)),
        time_between_tokens_ms=distribution(latencies(runs, between_tokens_ms)),
        longest_pause_ms=distribution(latencies(runs, _longest_pause_ms)),
        requests_per_second=len(answered) / seconds,
        goodput_per_second=None if good is None else good / seconds,
        share_within_target=None if good is None else good / len(requests),
        warmup_requests=sum(len(run.requests) for run in warmups),
        failed_warmup_requests=count_failures(warmups).total(),
    )


def latencies(runs: Sequence[Run], metric: Callable[[Request], float | None]) -> list[float]:
    values = (metric(request) for run in runs for request in run.requests if not request.error)
    return [value for value in values if value is not None]


def first_token_ms(request: Request) -> float | None:
    return None if request.first_token_seconds is None else 1000 * request.first_token_seconds


def between_tokens_ms(request: Request) -> float | None:
    first, last, tokens = request.first_token_seconds, request.last_token_seconds, request.output_tokens
    if first is None or last is None or tokens is None or tokens < 2:
        return None
    return 1000 * (last - first) / (tokens - 1)


def _longest_pause_ms(request: Request) -> float | None:
    return None if request.longest_pause_seconds is None else 1000 * request.longest_pause_seconds


def _meets_target(request: Request, workload: Workload) -> bool:
    pairs = (
        (first_token_ms(request), workload.max_first_token_ms),
        (between_tokens_ms(request), workload.max_between_tokens_ms),
    )
    return all(value is None or limit is None or value <= limit for value, limit in pairs)


def distribution(values: Sequence[float]) -> Distribution | None:
    if not values:
        return None
    p50, p90, p99 = np.percentile(values, [50, 90, 99]).tolist()
    return Distribution(
        mean=sum(values) / len(values), min=min(values), p50=p50, p90=p90, p99=p99, max=max(values)
    )


def count_failures(runs: Sequence[Run]) -> Counter[str]:
    return Counter(request.error for run in runs for request in run.requests if request.error)


def compare_with_best(ours: Measurement, peers: Sequence[Measurement]) -> Comparison | None:
    """Compares with the fastest peer.

    Returns None after any failure, as a failed peer might be the fastest.
    """
    if not peers or not all(measurement.succeeded for measurement in (ours, *peers)):
        return None
    best = max(peers, key=_throughput)
    return Comparison(best_peer=best.server, throughput_ratio=_throughput(ours) / _throughput(best))


def _throughput(measurement: Measurement) -> float:
    return measurement.summary.output_tokens_per_second if measurement.summary else 0.0
