"""A download's progress: the Hub client's bars on a terminal, and lines in a log."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from tgi_server.utils.sizes import format_bytes

logger = logging.getLogger(__name__)

REPORT_SECONDS = 10.0


@contextlib.contextmanager
def without_progress_bars() -> Iterator[None]:
    if are_progress_bars_disabled():
        yield
        return
    disable_progress_bars()
    try:
        yield
    finally:
        enable_progress_bars()


@contextlib.contextmanager
def show_progress(paths: list[Path], cached_model: Path, *, bars: bool) -> Iterator[None]:
    """Lines follow the cache on disk, as the client's callbacks differ by release and by transport."""
    if bars and sys.stderr.isatty() and not are_progress_bars_disabled():
        yield
        return
    started, finished = time.monotonic(), threading.Event()

    def report() -> None:
        whole = [path for path in paths if path.is_file()]
        size = format_bytes(sum(map(_size, [*whole, *cached_model.glob("blobs/*.incomplete")])))
        seconds = time.monotonic() - started
        logger.info("Downloaded %d of %d files, %s, in %.0f s.", len(whole), len(paths), size, seconds)

    def keep_reporting() -> None:
        while not finished.wait(REPORT_SECONDS):
            report()

    thread = threading.Thread(target=keep_reporting, daemon=True)
    thread.start()
    try:
        with without_progress_bars():
            yield
    finally:
        finished.set()
        thread.join()
    if any(path.is_file() for path in paths):
        report()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:  # it was renamed on completion
        return 0
