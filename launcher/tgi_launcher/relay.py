"""Keeps a JSON log all JSON: libraries and compilers write to a child's streams as they please."""

import contextlib
import io
import json
import logging
import threading
from collections.abc import Iterator
from typing import IO

_LAST_LINES_SECONDS = 1


@contextlib.contextmanager
def relay(stream: IO[bytes] | None, name: str) -> Iterator[None]:
    """Passes a child's own records on, and makes a record of each other line. Leave it after the child."""
    if stream is None:
        yield
        return
    thread = threading.Thread(target=_copy, args=(stream, name), daemon=True)
    thread.start()
    try:
        yield
    finally:
        thread.join(_LAST_LINES_SECONDS)


def _copy(stream: IO[bytes], name: str) -> None:
    [handler] = logging.getLogger().handlers
    assert isinstance(handler, logging.StreamHandler)
    # As text, a progress bar's carriage return ends a line too.
    with io.TextIOWrapper(stream, encoding="utf-8", errors="replace") as lines:
        for line in filter(None, map(str.rstrip, lines)):
            if not _is_record(line):
                # Past the level, since this may be all that a crash leaves.
                handler.handle(logging.LogRecord(name, logging.WARNING, "", 0, line, None, None))
                continue
            # Reading must go on even if the log is closed, or the child would block.
            with handler.lock or contextlib.nullcontext(), contextlib.suppress(OSError):
                handler.stream.write(line + "\n")
                handler.flush()


def _is_record(line: str) -> bool:
    try:
        return line.startswith('{"timestamp"') and "fields" in json.loads(line)
    except ValueError:
        return False
