"""The Ray actor that runs one rank on a node."""

import contextlib
import socket
from collections import deque
from typing import NamedTuple

import msgspec

from tgi_server.config import environment, launch_adapters
from tgi_server.executor.supervision.child_main import DUMP_SIGNAL, ChildArguments
from tgi_server.executor.supervision.child_process import ChildProcess, private_folder
from tgi_server.executor.supervision.reaper import Reaper
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.heartbeat import create_heartbeat, open_heartbeat

_MAX_UNREAD_LINES = 10_000


class NodeAddress(NamedTuple):
    host: str
    free_ports: tuple[int, int]  # for the rendezvous and for the engine's RPC server


class RankStatus(NamedTuple):
    exit_code: int | None
    heartbeat: bytes
    cpu_seconds: float
    is_stopped: bool
    lines: list[str]  # the output since the last status


class RankActor:
    """Starts a rank as a child process, just as the launcher does without Ray, and reports its status."""

    def __init__(self) -> None:
        self._folder = private_folder()
        self._reaper = Reaper(self._folder.name, "")
        self._heartbeat_fd = create_heartbeat()
        self._heartbeat = open_heartbeat(self._heartbeat_fd)
        self._lines: deque[str] = deque(maxlen=_MAX_UNREAD_LINES)

    def node_address(self) -> NodeAddress:
        import ray

        host = ray.util.get_node_ip_address()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with contextlib.ExitStack() as stack:
            first, second = (
                stack.enter_context(socket.create_server((host, 0), family=family)) for _ in range(2)
            )
            return NodeAddress(host, (first.getsockname()[1], second.getsockname()[1]))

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
        arguments = msgspec.json.decode(child_arguments, type=ChildArguments)
        config = launch_adapters.with_copies(self._folder.name, arguments.config)
        arguments = msgspec.structs.replace(arguments, config=config, heartbeat_fds=(self._heartbeat_fd,))
        self._child = ChildProcess(module, arguments, self._reaper, self._lines.append)

    def status(self, wants_dump: bool) -> RankStatus:
        if wants_dump:
            self._child.process.send_signal(DUMP_SIGNAL)
        if (exit_code := self._child.process.poll()) is not None:
            self._child.close()  # this waits for its last lines
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        return RankStatus(
            exit_code, bytes(self._heartbeat), self._child.cpu_seconds(), self._child.is_stopped(), lines
        )
