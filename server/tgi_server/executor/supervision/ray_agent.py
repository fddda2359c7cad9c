"""What runs on a Ray node for one rank. The rank is a process of its own, just as it is without Ray."""

import contextlib
import socket
from collections import deque
from typing import NamedTuple

import msgspec

from tgi_server.config import environment, launch_adapters
from tgi_server.executor.supervision.child_main import DUMP_SIGNAL, ChildArguments
from tgi_server.executor.supervision.child_process import Child
from tgi_server.executor.supervision.janitor import Janitor
from tgi_server.executor.supervision.socket_link import private_folder
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.heartbeat import create_page, open_page

_MOST_UNREAD_LINES = 10_000


class Place(NamedTuple):
    host: str
    free_ports: tuple[int, int]


class Report(NamedTuple):
    code: int | None
    heartbeat: bytes
    processor_seconds: float
    is_stopped: bool
    lines: list[str]


class Agent:
    def __init__(self) -> None:
        self._folder = private_folder()
        self._janitor = Janitor(self._folder.name, "")
        self._page = create_page()
        self._heartbeat = open_page(self._page)
        self._lines: deque[str] = deque(maxlen=_MOST_UNREAD_LINES)

    def place(self) -> Place:
        import ray

        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with contextlib.ExitStack() as stack:
            first, second = (
                stack.enter_context(socket.create_server((host, 0), family=family)) for _ in range(2)
            )
            return Place(host, (first.getsockname()[1], second.getsockname()[1]))

    def start(
        self,
        module: str,
        child_arguments: bytes,
        address: bytes,
        secret: bytes,
        variables: dict[str, str],
        adapters: dict[str, AdapterFiles],
    ) -> None:
        environment.export(variables, override=False)
        environment.export({environment.SCRATCH_NAME: self._folder.name})
        self._heartbeat.address, self._heartbeat.secret = address, secret
        launch_adapters.write_copies(self._folder.name, adapters)
        task = msgspec.json.decode(child_arguments, type=ChildArguments)
        config = launch_adapters.with_copies(self._folder.name, task.config)
        task = msgspec.structs.replace(task, config=config, heartbeat_fds=(self._page,))
        self._child = Child(module, task, self._janitor, self._lines.append)

    def report(self, wants_dump: bool) -> Report:
        if wants_dump:
            self._child.process.send_signal(DUMP_SIGNAL)
        if (code := self._child.process.poll()) is not None:
            self._child.close()  # for its last lines
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        return Report(
            code, bytes(self._heartbeat), self._child.processor_seconds(), self._child.is_stopped(), lines
        )
