"""The rank processes of one replica, which start together and end together."""

import contextlib
import signal
from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from tgi_server.config import launch_adapters
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.supervision.child_main import (
    DUMP_SIGNAL,
    EXPLAINED_FAILURE,
    ChildArguments,
    Rendezvous,
)
from tgi_server.executor.supervision.child_process import ChildProcess
from tgi_server.executor.supervision.reaper import Reaper
from tgi_server.protocol.heartbeat import open_heartbeat


class RankGroup(Protocol):
    """One run of a replica's ranks, locally or on Ray. A restart creates a new group."""

    def poll(self) -> int | None:
        """Returns an exit code once any rank has ended."""

    def cpu_seconds(self) -> float:
        """Returns the CPU time that all ranks have used."""

    def is_stopped(self) -> bool:
        """Returns whether a signal such as SIGSTOP has suspended any rank."""

    def dump_stacks(self) -> None:
        """Makes each rank print the stacks of its threads."""

    def kill(self) -> None: ...

    def close(self, flush_seconds: float = 0) -> None: ...


class LocalRankGroup:
    """A replica's ranks as child processes on this host."""

    def __init__(
        self, module: str, folder: str, reaper: Reaper, replica: int, heartbeat_fd: int, config: Config
    ) -> None:
        config = launch_adapters.with_copies(folder, config)
        self._path = Path(folder, f"ranks{replica}")
        open_heartbeat(heartbeat_fd).address = f"unix:{folder}/engine{replica or ''}".encode()
        rendezvous = Rendezvous(path=str(self._path))
        self._children = [
            ChildProcess(
                module,
                ChildArguments(
                    config=config, rank_info=rank_info, rendezvous=rendezvous, heartbeat_fds=(heartbeat_fd,)
                ),
                reaper,
            )
            for rank_info in ParallelLayout.of(config).rank_infos(replica)
        ]

    def poll(self) -> int | None:
        return primary_exit_code(child.process.poll() for child in self._children)

    def cpu_seconds(self) -> float:
        return sum(child.cpu_seconds() for child in self._children)

    def is_stopped(self) -> bool:
        return any(child.is_stopped() for child in self._children)

    def dump_stacks(self) -> None:
        for child in self._children:
            child.process.send_signal(DUMP_SIGNAL)

    def kill(self) -> None:
        for child in self._children:
            child.kill()

    def close(self, flush_seconds: float = 0) -> None:
        if flush_seconds:
            self._children[0].request_exit()
            self._children[0].wait(flush_seconds)
        self.kill()
        for child in self._children:
            child.close()
        for path in (self._path, Path(f"{self._path}-line")):
            with contextlib.suppress(FileNotFoundError):
                path.unlink()


def primary_exit_code(codes: Iterable[int | None]) -> int | None:
    """Returns the exit code that best explains a failure, since most ranks only follow the first to end."""
    ended = [code for code in codes if code is not None]
    return max(
        ended, key=lambda code: (code == EXPLAINED_FAILURE, code == -signal.SIGKILL, code < 0), default=None
    )
