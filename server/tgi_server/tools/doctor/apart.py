"""Runs a generator in a process of its own, so that its memory, its patches and its crash stay there."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from tgi_server.config.config import Config
from tgi_server.config.logs import configure_logging
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_EXIT_SECONDS = 60
_DONE = None


class Stopped(Exception):
    """The work did not reach its end. `fix` is empty when the cause names its own."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix


def run_apart(work: Callable[..., Iterator[Item]], config: Config, *arguments: Any) -> Iterator[Item]:
    """Yields each item as it comes, so that a crash loses only what was still to come."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_child, args=(sender, work, config, arguments))
    process.start()
    sender.close()
    try:
        while (item := receiver.recv()) is not _DONE:
            if isinstance(item, Stopped):
                raise item
            yield item
        process.join(_EXIT_SECONDS)  # a card's software saves its recipes and frees the card
    except EOFError:
        process.join(_EXIT_SECONDS)
        raise _death(process.exitcode) from None
    finally:
        process.kill()
        process.join()
        receiver.close()


def _death(status: int | None) -> Stopped:
    if status == -signal.SIGKILL:
        return Stopped("its process was killed, as when memory runs out", "give it more host memory")
    how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    return Stopped(f"its process died ({how})", "file a bug with this report and the log above")


def _child(
    sender: Connection, work: Callable[..., Iterator[Any]], config: Config, arguments: tuple[Any, ...]
) -> None:
    # A terminal sends Ctrl-C to the whole group, and the parent ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging(config.observability.log_level, config.observability.json_output)
    try:
        for item in work(config, *arguments):
            sender.send(item)
    except StartupError as error:
        sender.send(Stopped(str(error)))
    except Exception as error:
        logger.exception("A check could not finish.")
        sender.send(
            Stopped(f"{type(error).__name__}: {error}", "file a bug with this report and the log above")
        )
    else:
        sender.send(_DONE)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
