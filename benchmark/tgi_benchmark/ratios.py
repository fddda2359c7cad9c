"""Ratios between two servers' paired runs, with confidence intervals."""

import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tgi_benchmark.results import Ratio, Run, Summary, Verdict
from tgi_benchmark.summary import summarize

# Any of three figures can fail a comparison, so each must be surer than the usual 95%.
CONFIDENCE = 0.99
# An interval that reaches this many tolerances into the bad side has not ruled a regression out.
_NOISY_TOLERANCES = 3


class _Figure(NamedTuple):
    name: str
    read: Callable[[Summary], float | None]
    more_is_better: bool = False


_FIGURES = (
    _Figure("output tokens a second", lambda summary: summary.output_tokens_per_second, True),
    _Figure("time to first token", lambda summary: getattr(summary.time_to_first_token_ms, "mean", None)),
    _Figure("time between tokens", lambda summary: getattr(summary.time_between_tokens_ms, "mean", None)),
)


def paired_ratios(baseline: Sequence[Run], candidate: Sequence[Run], tolerance: float) -> list[Ratio]:
    pairs = [
        (summarize([], [old]), summarize([], [new])) for old, new in zip(baseline, candidate, strict=True)
    ]
    ratios = []
    for figure in _FIGURES:
        values = [(figure.read(old), figure.read(new)) for old, new in pairs]
        logs = [math.log(new / old) for old, new in values if old and new]
        if len(logs) > 1:
            ratios.append(_ratio(figure, logs, tolerance))
    return ratios


def _ratio(figure: _Figure, logs: list[float], tolerance: float) -> Ratio:
    mean = statistics.fmean(logs)
    margin = student_t(CONFIDENCE, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    loss, limit = -mean if figure.more_is_better else mean, math.log1p(tolerance)
    verdict: Verdict = "no change"
    if abs(loss) > max(limit, margin):
        verdict = "regression" if loss > 0 else "improvement"
    elif loss + margin > _NOISY_TOLERANCES * limit:
        verdict = "too noisy"
    low, ratio, high = (math.exp(mean + side * margin) for side in (-1, 0, 1))
    return Ratio(figure=figure.name, ratio=ratio, low=low, high=high, verdict=verdict)


def student_t(confidence: float, freedom: int) -> float:
    """The two-sided quantile. With t = sqrt(freedom) tan(angle), the density is a power of the cosine."""
    edges = np.linspace(0, math.pi / 2, 20_001)
    mass = np.cumsum(np.cos((edges[:-1] + edges[1:]) / 2) ** (freedom - 1))
    return math.sqrt(freedom) * math.tan(np.interp(confidence * mass[-1], mass, edges[1:]))
