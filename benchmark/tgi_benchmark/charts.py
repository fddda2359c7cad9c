"""What the page plots."""

import re
import statistics
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tgi_benchmark.results import Measurement, Report, Request, Summary
from tgi_benchmark.sheets import batch_figures
from tgi_benchmark.summary import between_tokens_ms, first_token_ms, latencies, summarize
from tgi_benchmark.training.experiment import LATENCY, TRAINING

Points = list[tuple[float, float]]
_PERCENTILES = [*range(0, 100, 5), 99, 100]


class Chart(NamedTuple):
    title: str
    x_title: str
    lines: list[tuple[str, Points]]


def charts(report: Report) -> list[Chart]:
    if report.mode == "training":
        return list(map(_by_latency, report.figures.values()))
    drawn = _by_batch(report) if report.batches else (*_by_rate(report), *_by_request(report))
    return [chart for chart in drawn if any(points for _, points in chart.lines)]


def _by_latency(rows: dict[str, dict[str, float]]) -> Chart:
    lines: dict[str, Points] = {}
    for name, row in rows.items():
        line = "deferred, by bound" if re.fullmatch(r"bound [^,]+", name) else name
        lines.setdefault(line, []).append((row[LATENCY], row[TRAINING]))
    return Chart(TRAINING, "mean latency of a request, s", list(lines.items()))


def _by_batch(report: Report) -> Iterator[Chart]:
    figures = {batch.size: batch_figures(batch, report.workload) for batch in report.batches}
    for title in ("Prefill, tokens/s", "Decode, tokens/s", "Prefill, ms", "Decode, ms a token"):
        points: Points = [
            (size, statistics.fmean(f[title])) for size, f in sorted(figures.items()) if f[title]
        ]
        yield Chart(title, "batch size", [("average", points)])


def _by_rate(report: Report) -> Iterator[Chart]:
    paced = {each.rate: each.summary for each in report.measurements if each.rate and each.summary}
    if len(paced) < 2:
        return

    def line(read: Callable[[Summary], float | None]) -> Points:
        return [(rate, value) for rate in sorted(paced) if (value := read(paced[rate])) is not None]

    def percentile(field: str, name: str) -> Points:
        return line(lambda summary: getattr(getattr(summary, field), name, None))

    x_title = "requests offered a second"
    answered, good = line(lambda s: s.requests_per_second), line(lambda s: s.goodput_per_second)
    yield Chart("Answers a second", x_title, [("all", answered), ("within the target", good)])
    yield Chart("Output tokens a second", x_title, [("all", line(lambda s: s.output_tokens_per_second))])
    for title, field in (
        ("to first token", "time_to_first_token_ms"),
        ("between tokens", "time_between_tokens_ms"),
    ):
        yield Chart(
            f"Time {title}, ms", x_title, [(name, percentile(field, name)) for name in ("p50", "p99")]
        )


def _by_request(report: Report) -> Iterator[Chart]:
    def speeds(measurement: Measurement) -> Points:
        return [
            (n, summarize([], [run]).output_tokens_per_second) for n, run in enumerate(measurement.runs, 1)
        ]

    def spread(measurement: Measurement, figure: Callable[[Request], float | None]) -> Points:
        values = latencies(measurement.runs, figure)
        return (
            list(zip(_PERCENTILES, np.percentile(values, _PERCENTILES).tolist(), strict=True))
            if values
            else []
        )

    for work, group in groupby(report.measurements, lambda measurement: measurement.work):
        measurements, of = list(group), f": {work}" if work else ""
        for title, figure in ("to first token", first_token_ms), ("between tokens", between_tokens_ms):
            lines = [(each.label, spread(each, figure)) for each in measurements]
            yield Chart(f"Time {title}, ms{of}", "percentile of requests", lines)
        yield Chart(
            f"Output tokens a second{of}", "run", [(each.label, speeds(each)) for each in measurements]
        )
