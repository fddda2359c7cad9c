"""Serves the eight calls of a TGI router, in v3 and in tgi-gaudi's v2, on an `AsyncLLM`."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc
from msgspec.structs import replace

from tgi_server.engine.rpc.server import engine_handler
from tgi_server.entrypoints.engines import InProcessEngineClient
from tgi_server.entrypoints.tgi_shard.batches import BatchEntry, Batches, BatchReply
from tgi_server.entrypoints.tgi_shard.budget import TokenBudget
from tgi_server.entrypoints.tgi_shard.requests import LIVENESS_ID, new_generation
from tgi_server.frontend.admission import RequestContext
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.protocol import rpc, shard_wire
from tgi_server.protocol.errors import ConfigError, RequestError
from tgi_server.protocol.heartbeat import Heartbeat
from tgi_server.protocol.shard_wire import Version

logger = logging.getLogger(__name__)

Fields = dict[str, Any]

# One call of the batching loop at a time, and beside it as many health probes as users send.
_THREADS = 32
# An error travels in a header, and clients drop the whole reply when that passes 8 KiB.
_ERROR_CHARACTERS = 500


class Call(NamedTuple):
    message: Any
    version: Version
    traceparent: str | None
    started_ns: int


Handler = Callable[[Call], Coroutine[Any, Any, Fields]]


class Shard:
    """Has a handler for each call. They run on the `AsyncLLM`'s event loop, and return the reply's fields."""

    def __init__(self, llm: AsyncLLM, block_size: int, url: str) -> None:
        self._llm = llm
        self._info = llm.model.info
        self._url = url
        self._batches = Batches(text_is_ids=llm.config.server.skip_tokenizer_in_tgi)
        self._budget = TokenBudget(self._info, block_size)
        self._compilations = 0
        self.handlers: dict[str, Handler] = {
            "ServiceDiscovery": self._discover,
            "Info": self._describe,
            "Warmup": self._warmup,
            "Health": self._health,
            "Prefill": self._prefill,
            "Decode": self._decode,
            "FilterBatch": self._filter_batch,
            "ClearCache": self._clear_cache,
        }

    async def _discover(self, call: Call) -> Fields:
        """Lists this socket alone, so that the router sees one shard however many ranks there are."""
        return {"urls": [self._url]}

    async def _health(self, call: Call) -> Fields:
        """Always succeeds, as the process ends when its engines have failed for good."""
        return {}

    async def _describe(self, call: Call) -> Fields:
        # With `requires_padding` the router builds no allocator, and so sends each prompt whole. From 2.4 on
        # it accepts an input limit above its prefill budget if the shard chunks prompts, as the engine does.
        # It rounds that budget up to `block_size`, which has no other use here, and so any prompt fits.
        return {
            "requires_padding": True,
            "support_chunking": True,
            "block_size": self._info.max_input_tokens,
            "dtype": f"torch.{self._info.dtype}",
            "device_type": self._info.device,
            "attention_impl": "paged",
        }

    async def _warmup(self, call: Call) -> Fields:
        """Agrees on the limits. The router's batch is not run, as the engine warms its own buckets."""
        message, budget = call.message, self._budget
        budget.agree(message.max_input_tokens, message.max_total_tokens, message.max_prefill_tokens)
        return {
            "max_supported_total_tokens": budget.max_batch_total_tokens,
            "max_input_tokens": budget.max_input_tokens,
            "max_total_tokens": budget.max_total_tokens,
        }

    async def _prefill(self, call: Call) -> Fields:
        batch = call.message.batch
        entries = await asyncio.gather(*(self._prepare(request, call) for request in batch.requests))
        running_id = call.message.cached_batch.id if call.message.HasField("cached_batch") else None
        reply = await self._batches.prefill(
            None if batch.id == LIVENESS_ID else batch.id, entries, running_id
        )
        return self._report(call, batch.id, reply)

    async def _decode(self, call: Call) -> Fields:
        batch_ids = [batch.id for batch in call.message.batches]
        reply = await self._batches.decode(batch_ids)
        return self._report(call, batch_ids[0], reply)

    async def _filter_batch(self, call: Call) -> Fields:
        """Never fails, and nor does `_clear_cache`, as the router would then abort."""
        batch_id = call.message.batch_id
        return self._cached_batch(call, batch_id, self._batches.filter(batch_id, call.message.request_ids))

    async def _clear_cache(self, call: Call) -> Fields:
        self._batches.clear(call.message.id if call.message.HasField("id") else None)
        return {}

    async def _prepare(self, request: Any, call: Call) -> BatchEntry:
        context = RequestContext(
            body_bytes=request.ByteSize(), traceparent=call.traceparent, wakeup=self._batches.wakeup
        )
        try:
            generation = new_generation(self._llm, request, call.version, context)
            await generation.prepare()
        except RequestError as error:
            logger.warning("Request %d failed: %s", request.id, error)
            return BatchEntry(request.id, None, str(error))
        # The text may be megabytes, of which truncation has left a few tokens.
        generation.requests = [replace(valid, prompt_text=None) for valid in generation.requests]
        return BatchEntry(request.id, generation)

    def _report(self, call: Call, batch_id: int, reply: BatchReply) -> Fields:
        # The router has no metric for this.
        if (
            count := sum(each.serving_compilations for each in self._llm.replicas.statuses)
        ) > self._compilations:
            self._compilations = count
            logger.warning("Compilations while serving: %d.", count)
        total_ns = time.perf_counter_ns() - call.started_ns
        return self._cached_batch(call, batch_id, reply.remaining) | {
            "generations": reply.generations,
            "forward_ns": reply.waited_ns,
            "decode_ns": total_ns - reply.waited_ns,
            "total_ns": total_ns,
        }

    def _cached_batch(self, call: Call, batch_id: int, entries: list[BatchEntry]) -> Fields:
        batch = {
            "id": batch_id,
            "request_ids": [entry.router_id for entry in entries],
            "size": len(entries),
            "max_tokens": self._budget.used_by(entries, call.version),
        }
        return {"batch": batch} if entries else {}


def make_server(llm: AsyncLLM, shard: Shard) -> grpc.Server:
    """Returns the shard's gRPC server. Call it on the event loop, to which its threads hand each call."""
    limit, loop = shard_wire.MAX_MESSAGE_BYTES, asyncio.get_running_loop()
    services = [
        grpc.method_handlers_generic_handler(
            shard_wire.service_name(version),
            {
                name: _rpc_handler(shard.handlers[name], method, version, loop)
                for name, method in shard_wire.methods(version).items()
            },
        )
        for version in shard_wire.VERSIONS
    ]
    # The static benchmark attaches to the engine's own service, at this socket.
    if isinstance(engine := llm.replicas.first_engine(), InProcessEngineClient):
        services.append(engine_handler(engine.loop))
    else:
        services.append(_EngineProxy(llm.replicas.heartbeats[0]))
    return grpc.server(
        ThreadPoolExecutor(max_workers=_THREADS),
        handlers=services,
        options=(("grpc.max_receive_message_length", limit), ("grpc.max_send_message_length", limit)),
    )


def _rpc_handler(
    handler: Handler, method: shard_wire.Method, version: Version, loop: asyncio.AbstractEventLoop
) -> Any:
    def handle(message: Any, context: grpc.ServicerContext) -> Any:
        traceparent = dict(context.invocation_metadata()).get("traceparent")
        call = Call(message, version, traceparent, time.perf_counter_ns())
        try:
            return method.response(**asyncio.run_coroutine_threadsafe(handler(call), loop).result())
        except ConfigError as error:
            logger.error("%s", error)
            return context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except RequestError as error:
            return context.abort(grpc.StatusCode.INTERNAL, str(error)[:_ERROR_CHARACTERS])

    return grpc.unary_unary_rpc_method_handler(
        handle, method.request.FromString, method.response.SerializeToString
    )


class _EngineProxy(grpc.GenericRpcHandler):  # type: ignore[misc]
    """Forwards the calls of the engine's own service, as bytes, to an engine in another process."""

    def __init__(self, heartbeat: Heartbeat) -> None:
        self._heartbeat = heartbeat

    def service(self, details: Any) -> Any:
        def forward(messages: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
            metadata = rpc.call_metadata(self._heartbeat.secret)
            with grpc.insecure_channel(self._heartbeat.address.decode(), rpc.CHANNEL_OPTIONS) as channel:
                try:
                    yield from channel.stream_stream(details.method)(messages, metadata=metadata)
                except grpc.RpcError as error:
                    context.abort(error.code(), error.details())

        is_for_engine = details.method.startswith(rpc.method_path(""))
        return grpc.stream_stream_rpc_method_handler(forward) if is_for_engine else None
