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

from tgi_server.executor.rank_rpc import Ranks, follow, gather_workers

SECRET = b"0123456789abcdef"


class Finished(Exception):
    pass


def test_only_ranks_with_the_secret_join_and_other_callers_delay_nobody():
    def finish(argument):
        raise Finished

    published = queue.SimpleQueue()
    runner = SimpleNamespace(compilations=int, cpu_fallbacks=int)
    with ThreadPoolExecutor() as pool, contextlib.ExitStack() as stack:
        store = SimpleNamespace(set=lambda _, value: published.put(value))
        gathering = pool.submit(gather_workers, store, 2, ("127.0.0.1", 0), SECRET)
        line = published.get(timeout=60)
        address = tuple(msgspec.msgpack.decode(line))
        stack.enter_context(socket.create_connection(address))  # it stays silent
        stack.enter_context(Client(address)).send_bytes(b"1")
        with pytest.raises(AuthenticationError):
            Client(address, authkey=SECRET[:-1])
        for rank in (2, 1):
            handlers = {"rank": lambda _, rank=rank: b"%d" % rank, "finish": finish}
            pool.submit(follow, SimpleNamespace(get=lambda _: line), rank, handlers, runner, SECRET)
        workers = gathering.result(60)
        answers = Ranks({"rank": lambda _: b"0"}, workers).call("rank", b"")
        for worker in workers:
            worker.ask("finish", b"")
    assert answers == [b"0", b"1", b"2"]
