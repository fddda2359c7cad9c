"""Tests of the comparison's statistics, on seeded runs whose true ratio is known."""

import random
import statistics
from collections import Counter
from itertools import pairwise

import pytest

from tgi_benchmark.measure import poisson_arrivals
from tgi_benchmark.ratios import paired_ratios, student_t
from tgi_benchmark.results import Request, Run


def run(seconds):
    request = Request(first_token_seconds=seconds / 4, last_token_seconds=seconds, output_tokens=9)
    return Run(seconds=seconds, requests=[request])


def trials(slowdown, noise):
    """Yields 100 comparisons, on a machine whose speed drifts far more than a pair's runs differ."""
    rng = random.Random(0)
    for _ in range(100):
        machine = [rng.uniform(1, 2) for _ in range(10)]
        old, new = (
            [run(factor * pace * rng.lognormvariate(0, noise)) for pace in machine]
            for factor in (1, slowdown)
        )
        yield paired_ratios(old, new, tolerance=0.05)


@pytest.mark.parametrize(
    ("slowdown", "noise", "verdict"),
    [
        (1, 0.03, "no change"),
        (1.02, 0.001, "no change"),
        (1.15, 0.03, "regression"),
        (0.85, 0.03, "improvement"),
        (1, 0.5, "too noisy"),
    ],
)
def test_every_figure_nearly_always_gets_the_right_verdict(slowdown, noise, verdict):
    verdicts = Counter(ratio.verdict for ratios in trials(slowdown, noise) for ratio in ratios)
    assert verdicts[verdict] >= 0.95 * 300


def test_the_interval_holds_the_true_ratio():
    assert sum(speed.low < 1 / 1.15 < speed.high for speed, *_ in trials(1.15, 0.1)) >= 97


@pytest.mark.parametrize(("freedom", "published"), [(1, 63.657), (2, 9.925), (9, 3.250), (120, 2.617)])
def test_students_quantile(freedom, published):
    assert student_t(0.99, freedom) == pytest.approx(published, abs=2e-3)


def test_arrivals_have_exponential_gaps():
    gaps = [b - a for a, b in pairwise(poisson_arrivals(20, 10_000, random.Random(0)))]
    assert (statistics.fmean(gaps), statistics.stdev(gaps)) == pytest.approx((0.05, 0.05), rel=0.05)
