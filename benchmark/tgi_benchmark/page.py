"""The report as one HTML file, with its plots drawn in SVG. It has no script and loads nothing."""

import math
from importlib.resources import files

import jinja2

from tgi_benchmark import sheets
from tgi_benchmark.charts import Chart, charts
from tgi_benchmark.results import Report


def render_page(report: Report) -> str:
    source = files("tgi_benchmark").joinpath("page.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True).from_string(source)
    return template.render(
        report=report,
        heading=sheets.heading(report),
        conclusion=sheets.conclusion(report),
        failures=list(sheets.failures(report)),
        tables=sheets.tables(report),
        plots=[(chart, _ticks(chart, 0), _ticks(chart, 1)) for chart in charts(report)],
    )


def _ticks(chart: Chart, axis: int) -> list[float]:
    """Round values from zero, so that a plot cannot make a small difference look large."""
    values = [point[axis] for _, points in chart.lines for point in points]
    highest = max(values) or 1
    unit = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(unit * factor for factor in (1, 2, 5, 10) if highest <= 5 * unit * factor)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    return [round(index * step, 12) for index in range(math.ceil(highest / step) + 1)]
