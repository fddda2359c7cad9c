"""The line from a replica's first rank to the others: it calls, and each answers in order."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import msgspec

from tgi_server.engine.step import Runner

Handlers = Mapping[str, Callable[[bytes], bytes]]

_ACCEPT_SECONDS = 0.05
_encode = msgspec.msgpack.encode


class _Reply(NamedTuple):
    result: bytes
    compilations: int
    cpu_fallbacks: int


class Worker:
    """Another rank, as the first sees it."""

    def __init__(self, connection: Connection) -> None:
        self.last_reply = _Reply(b"", 0, 0)
        self._connection = connection
        self._asked: deque[Future[bytes]] = deque()
        # Or it could block on a long reply while this rank blocks on sending it more.
        threading.Thread(target=self._read_replies, name="rank", daemon=True).start()

    def ask(self, name: str, argument: bytes) -> "Future[bytes]":
        self._asked.append(future := Future[bytes]())
        self._connection.send_bytes(_encode((name, argument)))
        return future

    def _read_replies(self) -> None:
        """If the rank dies, they stop coming, and the launcher ends this one too."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                self.last_reply = msgspec.msgpack.decode(self._connection.recv_bytes(), type=_Reply)
                self._asked.popleft().set_result(self.last_reply.result)


class Ranks:
    """All of a replica's, this one included."""

    def __init__(self, handlers: Handlers, workers: Sequence[Worker] = ()) -> None:
        self.workers = workers
        self._handlers = handlers

    def call(self, name: str, arguments: bytes | Sequence[bytes]) -> list[bytes]:
        """With one argument for all, or one for each."""
        own, *others = [arguments] * (1 + len(self.workers)) if isinstance(arguments, bytes) else arguments
        futures = [worker.ask(name, each) for worker, each in zip(self.workers, others, strict=True)]
        return [self._handlers[name](own), *(future.result() for future in futures)]


def gather_workers(store: Any, count: int, address: str | tuple[str, int], secret: bytes) -> list[Worker]:
    """Waits for `count` ranks that know the secret. Other callers are dropped, and delay nobody."""
    joined: dict[int, Connection] = {}

    def admit(connection: Connection) -> None:
        with contextlib.suppress(AuthenticationError, AssertionError, EOFError, OSError):
            if secret:
                deliver_challenge(connection, secret)
                answer_challenge(connection, secret)
            joined[int(connection.recv_bytes())] = _without_delay(connection)

    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET
    with socket.create_server(address, family=family) as listener:
        store.set("line", _encode(listener.getsockname()))
        listener.settimeout(_ACCEPT_SECONDS)
        while len(joined) < count:
            with contextlib.suppress(TimeoutError, ConnectionError):
                connection = Connection(listener.accept()[0].detach())
                threading.Thread(target=admit, args=(connection,), daemon=True).start()
    return [Worker(joined[rank]) for rank in sorted(joined)]


def follow(store: Any, rank: int, handlers: Handlers, runner: Runner, secret: bytes) -> None:
    """Answers the first rank for as long as that lives."""
    address = msgspec.msgpack.decode(store.get("line"), type=str | tuple[str, int])
    connection = _without_delay(Client(address, authkey=secret or None))
    connection.send_bytes(b"%d" % rank)
    while True:
        name, argument = msgspec.msgpack.decode(connection.recv_bytes(), type=tuple[str, bytes])
        result = handlers[name](argument)
        connection.send_bytes(_encode(_Reply(result, runner.compilations(), runner.cpu_fallbacks())))


def _without_delay(connection: Connection) -> Connection:
    with (
        contextlib.suppress(OSError),
        socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as tcp,
    ):
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
