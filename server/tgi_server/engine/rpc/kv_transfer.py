"""Carries KV blocks between engines over gRPC. They are read and written between steps."""

import logging
import threading
from collections.abc import Iterator
from functools import partial

import grpc
from msgspec import msgpack

from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.kv_cache.connector import KVLoad, RemoteKVConnector
from tgi_server.protocol import rpc
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import BlockRange

logger = logging.getLogger(__name__)

_CONCURRENT_LOADS = 4
_decode_range = msgpack.Decoder(BlockRange).decode
_decode_parts = msgpack.Decoder(tuple[bytes, ...]).decode


def export_handler(connector: RemoteKVConnector, loop: EngineCoreLoop) -> grpc.RpcMethodHandler:
    """Returns the producer's method, which streams a request's retained blocks."""

    def export(blocks: BlockRange, context: grpc.ServicerContext) -> Iterator[list[bytes]]:
        # All the reads are queued at once, or each would wait for a step of its own.
        firsts = range(blocks.first, blocks.end, connector.blocks_per_transfer)
        reads = [loop.call(partial(connector.read, blocks, first)) for first in firsts]
        try:
            while reads:
                yield reads.pop(0).result()
        except GenerationError as error:
            context.abort(grpc.StatusCode.NOT_FOUND, str(error))

    return grpc.unary_stream_rpc_method_handler(export, _decode_range, rpc.encode)


def start_loaders(connector: RemoteKVConnector, loop: EngineCoreLoop, timeout: float, secret: bytes) -> None:
    """Starts the consumer's threads, which carry out the connector's queued loads."""

    def transfer(load: KVLoad) -> None:
        with grpc.insecure_channel(load.address, rpc.CHANNEL_OPTIONS) as channel:
            export = channel.unary_stream(rpc.method_path(rpc.EXPORT_BLOCKS), rpc.encode, _decode_parts)
            for parts in export(load.blocks, timeout=timeout, metadata=rpc.call_metadata(secret)):
                loop.call(partial(connector.write, load, parts))

    def keep_loading() -> None:
        while load := connector.queued_loads.get():
            try:
                if load.is_wanted:
                    transfer(load)
            except Exception as error:
                if load.is_wanted:
                    cause = error.details() if isinstance(error, grpc.RpcError) else error
                    logger.warning("A KV transfer failed (%s), so its prompt is computed again.", cause)
            loop.call(partial(connector.finish, load)).result()

    for _ in range(_CONCURRENT_LOADS):
        threading.Thread(target=keep_loading, name="KV loader", daemon=True).start()
