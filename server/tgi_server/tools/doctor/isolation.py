"""Runs checks in processes of their own, so that their memory, their patches and their crashes stay there."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from tgi_server.config.config import Config
from tgi_server.config.logs import configure_logging
from tgi_server.protocol.errors import StartupError
from tgi_server.utils.garbage_collector import collect_rarely

logger = logging.getLogger(__name__)

Item = TypeVar("Item")

_EXIT_SECONDS = 60
_DONE = None


class CheckAborted(Exception):
    """The work did not reach its end. `fix` is empty when the cause names its own."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause, fix)
        self.cause = cause
        self.fix = fix


def run_isolated(work: Callable[..., Iterator[Item]], config: Config, *arguments: Any) -> Iterator[Item]:
    """Yields each item of `work(config, *arguments)` as it comes, so that a crash loses only the rest."""
    return run_ranks(work, config, [arguments])


def run_ranks(
    work: Callable[..., Iterator[Item]], config: Config, arguments_by_rank: Sequence[tuple[Any, ...]]
) -> Iterator[Item]:
    """Like `run_isolated`, in one process for each rank. It ends when the first rank does, or any fails."""
    context, processes = multiprocessing.get_context("spawn"), {}
    try:
        for arguments in arguments_by_rank:
            receiver, sender = context.Pipe(duplex=False)
            processes[receiver] = context.Process(target=_child, args=(sender, work, config, arguments))
            processes[receiver].start()
            sender.close()
        running = list(processes)
        first = running[0]
        while first in running:
            # When a rank dies the first one fails too, so the others are asked before it.
            ready = wait(running)
            receiver = next(each for each in reversed(running) if each in ready)
            try:
                item = receiver.recv()
            except EOFError:
                processes[receiver].join(_EXIT_SECONDS)
                raise _death(processes[receiver].exitcode) from None
            if isinstance(item, CheckAborted):
                raise item
            if item is _DONE:
                running.remove(receiver)
            else:
                yield item
        for process in processes.values():
            process.join(_EXIT_SECONDS)  # a card's software saves its recipes and frees the card
    finally:
        for receiver, process in processes.items():
            process.kill()
            process.join()
            receiver.close()


def _death(status: int | None) -> CheckAborted:
    if status == -signal.SIGKILL:
        return CheckAborted("its process was killed, as when memory runs out", "give it more host memory")
    how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    return CheckAborted(f"its process died ({how})", "file a bug with this report and the log above")


def _child(
    sender: Connection, work: Callable[..., Iterator[Any]], config: Config, arguments: tuple[Any, ...]
) -> None:
    # A terminal sends Ctrl-C to the whole group, and the parent ends this process.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    configure_logging(config.observability.log_level, config.observability.json_output)
    collect_rarely()
    try:
        for item in work(config, *arguments):
            sender.send(item)
    except StartupError as error:
        sender.send(CheckAborted(str(error)))
    except Exception as error:
        logger.exception("A check could not finish.")
        sender.send(
            CheckAborted(f"{type(error).__name__}: {error}", "file a bug with this report and the log above")
        )
    else:
        sender.send(_DONE)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
