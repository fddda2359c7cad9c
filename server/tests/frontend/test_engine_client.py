"""The front end's connection to an engine, against a gRPC server on a Unix socket."""

import asyncio

import grpc
import pytest

from tgi_server.frontend.routing.engine_client import EngineLostError, GrpcEngineClient
from tgi_server.protocol.heartbeat import Heartbeat


def test_a_lost_stream_leaves_no_task_behind(tmp_path):
    async def main():
        address, server = f"unix:{tmp_path}/engine", grpc.aio.server()  # it fails every call
        server.add_insecure_port(address)
        await server.start()
        before = asyncio.all_tasks()
        client = GrpcEngineClient(Heartbeat(address=address.encode()))
        with pytest.raises(EngineLostError):
            await client.stream(print, print)
        await client.close()
        await server.stop(None)
        started = asyncio.all_tasks() - before
        return (await asyncio.wait(started, timeout=5))[1] if started else set()

    assert asyncio.run(main()) == set()
