"""Typed calls from a replica's first rank to the workers of its other ranks, which answer in order."""

import contextlib
import socket
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Connection, answer_challenge, deliver_challenge
from typing import Any, Concatenate, ParamSpec, TypeVar

from msgspec import Raw, msgpack

from tgi_server.protocol.rpc import Signature, encode, signature

P = ParamSpec("P")
ResultT = TypeVar("ResultT")

_ACCEPT_SECONDS = 0.05
_ADDRESS_KEY = "rank rpc address"
# A call is a method's name and its arguments. A reply is the result and the worker's two counters.
_decode_call = msgpack.Decoder(tuple[str, Raw]).decode
_decode_reply = msgpack.Decoder(tuple[Raw, tuple[int, int]]).decode


class RemoteWorker:
    """The first rank's connection to the worker of another rank."""

    def __init__(self, connection: Connection) -> None:
        self.compilations = self.cpu_fallbacks = 0  # as of its last reply
        self._connection = connection
        self._pending: deque[tuple[Signature, Future[Any]]] = deque()
        # Without a reader, the rank could block on a long reply while this one blocks on sending it more.
        threading.Thread(target=self._read_replies, name="rank replies", daemon=True).start()

    def call(
        self, method: Callable[Concatenate[Any, P], ResultT], *args: P.args, **kwargs: P.kwargs
    ) -> "Future[ResultT]":
        """Starts a method of the remote worker. Its arguments are positional."""
        assert not kwargs
        self._pending.append((signature(method), future := Future[ResultT]()))
        self._connection.send_bytes(encode((method.__name__, args)))
        return future

    def _read_replies(self) -> None:
        # If the rank dies the replies stop, and the supervisor ends this process too.
        with contextlib.suppress(EOFError, OSError):
            while True:
                result, (self.compilations, self.cpu_fallbacks) = _decode_reply(self._connection.recv_bytes())
                called, future = self._pending.popleft()
                future.set_result(called.decode_result(result))


def accept_workers(
    store: Any, count: int, address: str | tuple[str, int], secret: bytes
) -> list[RemoteWorker]:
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
        store.set(_ADDRESS_KEY, encode(listener.getsockname()))
        listener.settimeout(_ACCEPT_SECONDS)
        while len(joined) < count:
            with contextlib.suppress(TimeoutError, ConnectionError):
                connection = Connection(listener.accept()[0].detach())
                threading.Thread(target=admit, args=(connection,), daemon=True).start()
    return [RemoteWorker(joined[rank]) for rank in sorted(joined)]


def serve_worker(store: Any, rank: int, worker: Any, secret: bytes) -> None:
    """Connects to the first rank, and runs its calls on `worker` for as long as that rank lives."""
    address = msgpack.decode(store.get(_ADDRESS_KEY), type=str | tuple[str, int])
    connection = _without_delay(Client(address, authkey=secret or None))
    connection.send_bytes(b"%d" % rank)
    while True:
        name, arguments = _decode_call(connection.recv_bytes())
        method = getattr(type(worker), name)
        result = method(worker, *signature(method).decode_arguments(arguments))
        connection.send_bytes(encode((result, worker.counters())))


def _without_delay(connection: Connection) -> Connection:
    with (
        contextlib.suppress(OSError),
        socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as tcp,
    ):
        tcp.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
