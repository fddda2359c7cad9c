"""Carries cache blocks between engines. They are read and written between steps, and travel meanwhile."""

import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.engine.kv_cache.connector import Handover, Import
from tgi_server.protocol import wire
from tgi_server.protocol.errors import GenerationError
from tgi_server.protocol.messages import BlockPiece, ExportRequest

logger = logging.getLogger(__name__)

_IMPORTS_AT_ONCE = 4


def handover_service(
    handover: Handover, loop: EngineCoreLoop, timeout: float, secret: bytes
) -> grpc.GenericRpcHandler:
    importers = ThreadPoolExecutor(_IMPORTS_AT_ONCE, "import")

    def fetch(arriving: Import) -> None:
        importers.submit(_fetch, arriving, loop, timeout, secret)

    def export(wanted: ExportRequest, context: grpc.ServicerContext) -> Iterator[BlockPiece]:
        # All at once, or each piece would wait for a step of its own.
        firsts = range(wanted.first_block, wanted.end_block, handover.blocks.piece)
        pieces = [loop.call(partial(handover.read, wanted, first)) for first in firsts]
        try:
            while pieces:
                yield BlockPiece(parts=tuple(pieces.pop(0).result()))
        except GenerationError as error:
            context.abort(grpc.StatusCode.NOT_FOUND, str(error))

    handover.fetch = fetch
    method = grpc.unary_stream_rpc_method_handler(export, wire.decoder(ExportRequest), wire.encode)
    return grpc.method_handlers_generic_handler(wire.SERVICE, {"Export": method})


def _fetch(arriving: Import, loop: EngineCoreLoop, timeout: float, secret: bytes) -> None:
    try:
        if arriving.is_wanted:
            with grpc.insecure_channel(arriving.address, wire.CHANNEL_OPTIONS) as channel:
                export = channel.unary_stream(wire.EXPORT_METHOD, wire.encode, wire.decoder(BlockPiece))
                for piece in export(arriving.wanted, timeout=timeout, metadata=wire.call_metadata(secret)):
                    loop.call(partial(arriving.write, piece.parts))
    except grpc.RpcError as error:
        if arriving.is_wanted:
            logger.warning("A hand-over failed (%s), so its prompt is computed again.", error.details())
    finally:
        loop.call(arriving.finish).result()
