"""The connections from a replica's first rank to the others, as they are made across hosts."""

import contextlib
import queue
import socket
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client
from types import SimpleNamespace

import msgspec
import pytest

from tgi_server.executor.rank_rpc import accept_workers, serve_worker

SECRET = b"0123456789abcdef"


class Finished(Exception):
    pass


class Worker:
    def __init__(self, rank):
        self._rank = rank

    def add_rank(self, numbers: tuple[int, ...]) -> tuple[int, ...]:
        return (*numbers, self._rank)

    def finish(self) -> None:
        raise Finished

    def counters(self):
        return 10 * self._rank, 0


def test_only_ranks_with_the_secret_join_and_other_callers_delay_nobody():
    published = queue.SimpleQueue()
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        store = SimpleNamespace(set=lambda _, value: published.put(value))
        gathering = pool.submit(accept_workers, store, 2, ("127.0.0.1", 0), SECRET)
        line = published.get(timeout=60)
        address = tuple(msgspec.msgpack.decode(line))
        stack.enter_context(socket.create_connection(address))  # it stays silent
        stack.enter_context(Client(address)).send_bytes(b"1")
        with pytest.raises(AuthenticationError):
            Client(address, authkey=SECRET[:-1])
        for rank in (2, 1):
            pool.submit(serve_worker, SimpleNamespace(get=lambda _: line), rank, Worker(rank), SECRET)
        workers = gathering.result(60)
        answers = [worker.call(Worker.add_rank, (7,)).result(60) for worker in workers]
        for worker in workers:
            worker.call(Worker.finish)
    assert answers == [(7, 1), (7, 2)]
    assert [worker.compilations for worker in workers] == [10, 20]
