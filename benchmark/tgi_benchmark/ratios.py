"""Computes the ratios between two servers' paired runs, with confidence intervals."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tgi_benchmark.results import Ratio, Run, Summary, Verdict
from tgi_benchmark.summary import summarize

# Any of three metrics can fail a comparison, so each needs more confidence than the usual 95%.
CONFIDENCE = 0.99
# A result is too noisy if its interval admits a slowdown of this many times the tolerance.
_NOISY_TOLERANCES = 3


class _Metric(NamedTuple):
    name: str
    read: Callable[[Summary], float | None]
    higher_is_better: bool = False


_METRICS = (
    _Metric("output tokens a second", lambda summary: summary.output_tokens_per_second, True),
    _Metric("time to first token", lambda summary: getattr(summary.time_to_first_token_ms, "mean", None)),
    _Metric("time between tokens", lambda summary: getattr(summary.time_between_tokens_ms, "mean", None)),
)


def paired_ratios(baseline: Sequence[Run], candidate: Sequence[Run], tolerance: float) -> list[Ratio]:
    """Returns each metric's geometric mean ratio of candidate to baseline, with a verdict."""
    pairs = [
        (summarize([], [old]), summarize([], [new])) for old, new in zip(baseline, candidate, strict=True)
    ]
    ratios = []
    for metric in _METRICS:
        values = [(metric.read(old), metric.read(new)) for old, new in pairs]
        logs = [math.log(new / old) for old, new in values if old and new]
        if len(logs) > 1:
            ratios.append(_ratio(metric, logs, tolerance))
    return ratios


def _ratio(metric: _Metric, logs: list[float], tolerance: float) -> Ratio:
    mean = statistics.fmean(logs)
    margin = student_t(CONFIDENCE, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    loss, limit = -mean if metric.higher_is_better else mean, math.log1p(tolerance)
    verdict: Verdict = "no change"
    if abs(loss) > max(limit, margin):
        verdict = "regression" if loss > 0 else "improvement"
    elif loss + margin > _NOISY_TOLERANCES * limit:
        verdict = "too noisy"
    low, ratio, high = (math.exp(mean + side * margin) for side in (-1, 0, 1))
    return Ratio(figure=metric.name, ratio=ratio, low=low, high=high, verdict=verdict)


def student_t(confidence: float, degrees_of_freedom: int) -> float:
    """Returns the two-sided quantile of Student's t distribution.

    It integrates numerically: with t = sqrt(degrees_of_freedom) * tan(angle), the density is a power of
    cos(angle).
    """
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (degrees_of_freedom - 1))
    return math.sqrt(degrees_of_freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))
