"""What the terminal shows: progress on standard error, results on standard output."""

import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tgi_benchmark.results import Distribution, Measurement, Report
from tgi_benchmark.summary import count_failures

REASONS_SHOWN = 5


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    console = _console(stderr=True)
    if not console.is_terminal:
        console.print(title, soft_wrap=True)
        yield lambda steps: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # Drawn seldom, since the server may be sharing these cores.
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)


def show_report(report: Report) -> None:
    console, workload = _console(), report.workload
    console.print(f"{report.model} on {report.cpu}", soft_wrap=True)
    console.print(
        f"streams: {workload.streams}, tokens in: {workload.input_tokens}, "
        f"tokens out: {workload.output_tokens}, runs: {workload.runs}, seed: {workload.seed}",
        soft_wrap=True,
    )
    console.print(_table(report.measurements))
    for measurement in report.measurements:
        for line in _failures(measurement):
            console.print(f"{measurement.server.label}: {line}", style="red", soft_wrap=True)
    if comparison := report.comparison:
        console.print(
            f"Ratio to the best peer ({comparison.best_peer.label}): {comparison.throughput_ratio:.2f}",
            style="bold",
        )
    elif report.mode == "peers":
        console.print("No ratio: it needs every request to every server to succeed.")


def _console(*, stderr: bool = False) -> Console:
    # Servers' messages hold brackets and colons, which are not ours to interpret.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _table(measurements: list[Measurement]) -> Table:
    headers = "Output\ntokens/s", "First token\nms, p50 / p99", "Between tokens\nms, p50 / p99", "Failed"
    figures = (Column(header, justify="right", no_wrap=True) for header in headers)
    table = Table(Column("Server", overflow="fold"), *figures, box=box.SIMPLE_HEAD, pad_edge=False)
    for measurement in measurements:
        if (summary := measurement.summary) is None:
            table.add_row(measurement.server.label, "-", "-", "-", "all", style="red")
            continue
        table.add_row(
            measurement.server.label,
            f"{summary.output_tokens_per_second:,.1f}",
            _percentiles(summary.time_to_first_token_ms, decimals=0),
            _percentiles(summary.time_between_tokens_ms, decimals=1),
            f"{summary.failed_requests} of {summary.requests}",
            style=None if measurement.succeeded else "red",
        )
    return table


def _percentiles(times: Distribution | None, decimals: int) -> str:
    return f"{times.p50:,.{decimals}f} / {times.p99:,.{decimals}f}" if times else "-"


def _failures(measurement: Measurement) -> Iterator[str]:
    if measurement.error:
        yield measurement.error
        if measurement.server.command:
            yield f"for its whole log, run: {shlex.join(measurement.server.command)}"
    reasons = count_failures([*measurement.warmups, *measurement.runs]).most_common()
    for reason, count in reasons[:REASONS_SHOWN]:
        yield f"{count} failed: {reason}"
    if others := sum(count for _, count in reasons[REASONS_SHOWN:]):
        yield f"{others} failed for other reasons"
