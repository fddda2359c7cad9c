"""One life of a replica: its ranks' processes, which start together and end together."""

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
from tgi_server.executor.supervision.child_process import Child
from tgi_server.executor.supervision.janitor import Janitor
from tgi_server.protocol.heartbeat import open_page


class Group(Protocol):
    def poll(self) -> int | None:
        """An exit status, once any rank has ended."""

    def processor_seconds(self) -> float: ...

    def is_stopped(self) -> bool:
        """Says whether a signal such as SIGSTOP has suspended any rank."""

    def dump(self) -> None:
        """Has each rank print where its threads are."""

    def kill(self) -> None: ...

    def close(self, flush_seconds: float = 0) -> None: ...


class LocalGroup:
    def __init__(
        self, module: str, folder: str, janitor: Janitor, replica: int, page: int, config: Config
    ) -> None:
        config = launch_adapters.with_copies(folder, config)
        self._path = Path(folder, f"ranks{replica}")
        open_page(page).address = f"unix:{folder}/engine{replica or ''}".encode()
        rendezvous = Rendezvous(path=str(self._path))
        self._children = [
            Child(
                module,
                ChildArguments(
                    config=config, rank_info=rank_info, rendezvous=rendezvous, heartbeat_fds=(page,)
                ),
                janitor,
            )
            for rank_info in ParallelLayout.of(config).rank_infos(replica)
        ]

    def poll(self) -> int | None:
        return most_telling(child.process.poll() for child in self._children)

    def processor_seconds(self) -> float:
        return sum(child.processor_seconds() for child in self._children)

    def is_stopped(self) -> bool:
        return any(child.is_stopped() for child in self._children)

    def dump(self) -> None:
        for child in self._children:
            child.process.send_signal(DUMP_SIGNAL)

    def kill(self) -> None:
        for child in self._children:
            child.kill()

    def close(self, flush_seconds: float = 0) -> None:
        if flush_seconds:
            self._children[0].dismiss()
            self._children[0].wait(flush_seconds)
        self.kill()
        for child in self._children:
            child.close()
        for path in (self._path, Path(f"{self._path}-line")):
            with contextlib.suppress(FileNotFoundError):
                path.unlink()


def most_telling(codes: Iterable[int | None]) -> int | None:
    """When several ranks have ended, most have only followed the first."""
    ended = [code for code in codes if code is not None]
    return max(
        ended, key=lambda code: (code == EXPLAINED_FAILURE, code == -signal.SIGKILL, code < 0), default=None
    )
