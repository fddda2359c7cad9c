"""Renders a report as one HTML file with SVG charts. The page has no script and loads nothing."""

import math
import re
import statistics
from collections.abc import Callable, Iterator
from importlib.resources import files
from itertools import groupby
from typing import NamedTuple

import jinja2
import numpy as np

from tgi_benchmark import formatting
from tgi_benchmark.results import Measurement, Report, Request, Summary
from tgi_benchmark.summary import between_tokens_ms, first_token_ms, latencies, summarize
from tgi_benchmark.training.experiment import LATENCY, TRAINING

Points = list[tuple[float, float]]
_PERCENTILES = [*range(0, 100, 5), 99, 100]


class Chart(NamedTuple):
    """A line chart. Each line has a name and its points."""

    title: str
    x_title: str
    lines: list[tuple[str, Points]]


def charts(report: Report) -> list[Chart]:
    """Returns the charts for a report, without those that have no points."""
    if report.mode == "training":
        return list(map(_by_latency, report.figures.values()))
    candidates = _by_batch(report) if report.batches else (*_by_rate(report), *_by_request(report))
    return [chart for chart in candidates if any(points for _, points in chart.lines)]


def _by_latency(rows: dict[str, dict[str, float]]) -> Chart:
    lines: dict[str, Points] = {}
    for name, row in rows.items():
        line = "deferred, by bound" if re.fullmatch(r"bound [^,]+", name) else name
        lines.setdefault(line, []).append((row[LATENCY], row[TRAINING]))
    return Chart(TRAINING, "mean latency of a request, s", list(lines.items()))


def _by_batch(report: Report) -> Iterator[Chart]:
    figures = {batch.size: formatting.batch_metrics(batch, report.workload) for batch in report.batches}
    for title in ("Prefill, tokens/s", "Decode, tokens/s", "Prefill, ms", "Decode, ms per token"):
        points: Points = [
            (size, statistics.fmean(f[title])) for size, f in sorted(figures.items()) if f[title]
        ]
        yield Chart(title, "batch size", [("average", points)])


def _by_rate(report: Report) -> Iterator[Chart]:
    by_rate = {item.rate: item.summary for item in report.measurements if item.rate and item.summary}
    if len(by_rate) < 2:
        return

    def line(read: Callable[[Summary], float | None]) -> Points:
        return [(rate, value) for rate in sorted(by_rate) if (value := read(by_rate[rate])) is not None]

    def percentile(field: str, name: str) -> Points:
        return line(lambda summary: getattr(getattr(summary, field), name, None))

    x_title = "offered requests per second"
    answered, good = line(lambda s: s.requests_per_second), line(lambda s: s.goodput_per_second)
    yield Chart("Completed requests per second", x_title, [("all", answered), ("within the target", good)])
    yield Chart("Output tokens per second", x_title, [("all", line(lambda s: s.output_tokens_per_second))])
    for title, field in (
        ("to first token", "time_to_first_token_ms"),
        ("between tokens", "time_between_tokens_ms"),
    ):
        yield Chart(
            f"Time {title}, ms", x_title, [(name, percentile(field, name)) for name in ("p50", "p99")]
        )


def _by_request(report: Report) -> Iterator[Chart]:
    def throughputs(measurement: Measurement) -> Points:
        return [
            (n, summarize([], [run]).output_tokens_per_second) for n, run in enumerate(measurement.runs, 1)
        ]

    def percentiles(measurement: Measurement, figure: Callable[[Request], float | None]) -> Points:
        values = latencies(measurement.runs, figure)
        return (
            list(zip(_PERCENTILES, np.percentile(values, _PERCENTILES).tolist(), strict=True))
            if values
            else []
        )

    for scenario, group in groupby(report.measurements, lambda measurement: measurement.work):
        measurements, suffix = list(group), f": {scenario}" if scenario else ""
        for title, figure in ("to first token", first_token_ms), ("between tokens", between_tokens_ms):
            lines = [(item.label, percentiles(item, figure)) for item in measurements]
            yield Chart(f"Time {title}, ms{suffix}", "percentile of requests", lines)
        yield Chart(
            f"Output tokens per second{suffix}",
            "run",
            [(item.label, throughputs(item)) for item in measurements],
        )


def render_page(report: Report) -> str:
    source = files("tgi_benchmark").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(
        report=report,
        heading=formatting.heading(report),
        conclusion=formatting.conclusion(report),
        failures=list(formatting.failures(report)),
        tables=formatting.tables(report),
        plots=[(chart, _ticks(chart, 0), _ticks(chart, 1)) for chart in charts(report)],
    )


def _ticks(chart: Chart, axis: int) -> list[float]:
    """Returns round tick values that start at zero, so that a small difference cannot look large."""
    values = [point[axis] for _, points in chart.lines for point in points]
    highest = max(values) or 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if highest <= 5 * unit * factor)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return [round(index * step, 12) for index in range(math.ceil(highest / step) + 1)]
