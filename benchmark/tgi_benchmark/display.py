"""Terminal output: progress goes to standard error, and results go to standard output."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tgi_benchmark import formatting
from tgi_benchmark.results import Report


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar, or only the title if stderr is not a terminal.

    Yields a function that advances it.
    """
    console = _console(stderr=True)
    if not console.is_terminal:
        console.print(title, soft_wrap=True)
        yield lambda steps: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    # Redraw rarely, because the server may share these cores.
    with Progress(
        *columns, TimeElapsedColumn(), console=console, transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)


def warn(text: str) -> None:
    _console(stderr=True).print(f"warning: {text}", soft_wrap=True)


def show_report(report: Report) -> None:
    console = _console()
    for line in formatting.heading(report):
        console.print(line, soft_wrap=True)
    for text_table in formatting.tables(report):
        first, *others = text_table.headers
        figures = (Column(header, justify="right", no_wrap=True) for header in others)
        table = Table(Column(first, overflow="fold"), *figures, box=box.SIMPLE_HEAD, pad_edge=False)
        for row in text_table.rows:
            table.add_row(*row.cells, style="red" if row.is_bad else None)
        console.print(table)
    for line in formatting.failures(report):
        console.print(line, style="red", soft_wrap=True)
    if conclusion := formatting.conclusion(report):
        console.print(conclusion, style="bold", soft_wrap=True)


def _console(*, stderr: bool = False) -> Console:
    # Servers' messages contain brackets and colons, which must not be read as markup.
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)
