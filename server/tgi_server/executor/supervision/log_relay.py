"""Passes a child's lines on. It keeps a JSON log all JSON: libraries and compilers write as they please."""

import contextlib
import io
import json
import logging
import threading
from collections.abc import Callable, Iterator
from typing import IO

_LAST_LINES_SECONDS = 1


@contextlib.contextmanager
def reading(stream: IO[bytes], on_line: Callable[[str], None]) -> Iterator[None]:
    """Leave it after the child has ended."""

    def read() -> None:
        # As text, a progress bar's carriage return ends a line too.
        with io.TextIOWrapper(stream, encoding="utf-8", errors="replace") as lines:
            for line in filter(None, map(str.rstrip, lines)):
                on_line(line)

    thread = threading.Thread(target=read, daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(_LAST_LINES_SECONDS)


def pass_on(name: str, json_output: bool, line: str) -> None:
    [handler] = logging.getLogger().handlers
    assert isinstance(handler, logging.StreamHandler)
    if json_output and not _is_record(line):
        # Past the level, since this may be all that a crash leaves.
        handler.handle(logging.LogRecord(name, logging.WARNING, "", 0, line, None, None))
        return
    # Reading must go on even if the log is closed, or the child would block.
    with handler.lock or contextlib.nullcontext(), contextlib.suppress(OSError):
        handler.stream.write(line + "\n")
        handler.flush()


def _is_record(line: str) -> bool:
    try:
        return line.startswith('{"timestamp"') and "fields" in json.loads(line)
    except ValueError:
        return False
