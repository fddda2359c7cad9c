import pytest
from msgspec.structs import asdict

from tgi_benchmark.results import Measurement, Request, Run, Server, Workload
from tgi_benchmark.summary import compare_with_best, distribution, summarize


def answer(first=1.0, last=2.0, tokens=11, error=None):
    return Request(first_token_seconds=first, last_token_seconds=last, output_tokens=tokens, error=error)


def run(seconds, *requests):
    return Run(seconds=seconds, requests=list(requests))


def measured(name, *runs):
    return Measurement(server=Server(name=name), summary=summarize([], runs), runs=list(runs))


def test_throughput_is_all_tokens_over_all_time():
    summary = summarize([], [run(2, answer(), answer()), run(9, answer(), answer())])
    assert summary.output_tokens_per_second == 4


def test_latencies_are_per_request():
    summary = summarize([], [run(9, answer(1, 2), answer(3, 6))])
    assert summary.time_to_first_token_ms.p50 == 2000
    assert (summary.time_between_tokens_ms.min, summary.time_between_tokens_ms.max) == (100, 300)


def test_one_token_has_no_time_between_tokens():
    assert summarize([], [run(1, answer(tokens=1))]).time_between_tokens_ms is None


def test_a_failed_request_is_counted_but_adds_no_tokens_or_latencies():
    summary = summarize([], [run(2, answer(), answer(first=0.1, tokens=4, error="short"))])
    assert (summary.requests, summary.failed_requests) == (2, 1)
    assert summary.output_tokens_per_second == 5.5
    assert summary.time_to_first_token_ms.min == 1000


def test_the_warmup_adds_failures_and_no_figures():
    summary = summarize([run(50, answer(first=40, last=50), Request(error="HTTP 429"))], [run(2, answer())])
    assert (summary.requests, summary.failed_requests) == (3, 1)
    assert summary.output_tokens_per_second == 5.5
    assert summary.time_to_first_token_ms.max == 1000


def test_goodput_counts_the_answers_that_meet_both_targets():
    sizes = {"streams": 1, "input_tokens": 1, "output_tokens": 11, "runs": 1, "seed": 0}
    workload = Workload(**sizes, max_first_token_ms=1000, max_between_tokens_ms=150)
    late, slow_decode = answer(1.1, 2), answer(1, 3)
    summary = summarize([], [run(2, answer(), late, slow_decode, answer(error="short"))], workload)
    assert (summary.requests_per_second, summary.goodput_per_second) == (1.5, 0.5)
    assert summary.share_within_target == 0.25


def test_percentiles_interpolate():
    expected = {"mean": 40, "min": 0, "p50": 20, "p90": 84, "p99": 98.4, "max": 100}
    assert asdict(distribution([100, 0, 20])) == pytest.approx(expected)


def test_the_ratio_is_to_the_fastest_peer():
    peers = [measured("slow", run(20, answer())), measured("fast", run(6, answer()))]
    comparison = compare_with_best(measured("ours", run(2, answer())), peers)
    assert comparison.best_peer.name == "fast"
    assert comparison.throughput_ratio == pytest.approx(3)


@pytest.mark.parametrize(
    "failed",
    [
        Measurement(server=Server(name="dead"), error="exited"),
        measured("short", run(2, answer(), answer(error="short"))),
    ],
)
def test_any_failure_withholds_the_ratio(failed):
    healthy = measured("sound", run(2, answer()))
    assert compare_with_best(healthy, [healthy, failed]) is None
    assert compare_with_best(failed, [healthy]) is None
