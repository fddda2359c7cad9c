"""What the terminal shows: progress on standard error, results on standard output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tgi_benchmark import sheets
from tgi_benchmark.results import Report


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


def warn(text: str) -> None:
    _console(stderr=True).print(f"warning: {text}", soft_wrap=True)


def show_report(report: Report) -> None:
    console = _console()
    for line in sheets.heading(report):
        console.print(line, soft_wrap=True)
    for sheet in sheets.tables(report):
        first, *others = sheet.headers
        figures = (Column(header, justify="right", no_wrap=True) for header in others)
        table = Table(Column(first, overflow="fold"), *figures, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in sheet.rows:
            table.add_row(*row.cells, style="red" if row.is_bad else None)
        console.print(table)
    for line in sheets.failures(report):
        console.print(line, style="red", soft_wrap=True)
    if conclusion := sheets.conclusion(report):
        console.print(conclusion, style="bold", soft_wrap=True)


def _console(*, stderr: bool = False) -> Console:
    # Servers' messages hold brackets and colons, which are not ours to interpret.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
