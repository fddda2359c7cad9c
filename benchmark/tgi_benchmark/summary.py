"""Turns records of requests into figures."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from tgi_benchmark.results import Comparison, Distribution, Measurement, Run, Summary


def summarize(warmups: Sequence[Run], runs: Sequence[Run]) -> Summary:
    """A failed request adds its time and none of its tokens or latencies."""
    output_tokens = 0
    first_token_ms, between_tokens_ms = [], []
    for request in (request for run in runs for request in run.requests):
        first, last, tokens = request.first_token_seconds, request.last_token_seconds, request.output_tokens
        if request.error or first is None or last is None or tokens is None:
            continue
        output_tokens += tokens
        first_token_ms.append(1000 * first)
        if tokens > 1:
            between_tokens_ms.append(1000 * (last - first) / (tokens - 1))
    every_run = [*warmups, *runs]
    return Summary(
        requests=sum(len(run.requests) for run in every_run),
        failed_requests=count_failures(every_run).total(),
        output_tokens_per_second=output_tokens / sum(run.seconds for run in runs),
        time_to_first_token_ms=distribution(first_token_ms),
        time_between_tokens_ms=distribution(between_tokens_ms),
    )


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
    """None after any failure: the peer that failed might have been the best."""
    if not peers or not all(measurement.succeeded for measurement in (ours, *peers)):
        return None
    best = max(peers, key=_throughput)
    return Comparison(best_peer=best.server, throughput_ratio=_throughput(ours) / _throughput(best))


def _throughput(measurement: Measurement) -> float:
    return measurement.summary.output_tokens_per_second if measurement.summary else 0.0
