"""Runs work of unknown length, such as compiling a grammar, so that no other work waits for it."""

import contextlib
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

ResultT = TypeVar("ResultT")

_QUICK_SECONDS = 0.1
_SLOW_NICENESS = 5


def run_in_background(work: Callable[..., ResultT], *arguments: object) -> "Future[ResultT]":
    """Runs `work` in a new thread, because in a pool a few slow jobs would hold up all the quick ones.

    Work that turns out to be slow gets a lower priority. The caller bounds the number of jobs.
    """
    future: Future[ResultT] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        timer = threading.Timer(_QUICK_SECONDS, _lower_priority, [threading.get_native_id()])
        timer.start()
        try:
            future.set_result(work(*arguments))
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)
        finally:
            timer.cancel()

    threading.Thread(target=run, name="background", daemon=True).start()
    return future


def _lower_priority(thread_id: int) -> None:
    # On Linux, a priority belongs to one thread.
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, thread_id, _SLOW_NICENESS)
