"""The eight calls of a TGI router, in v3 and in tgi-gaudi's v2."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import grpc

from tgi_server.config.config import Config
from tgi_server.engine.core_loop import EngineCoreLoop
from tgi_server.entrypoints.tgi_shard.batches import Batches, Member, News
from tgi_server.entrypoints.tgi_shard.budget import Budget
from tgi_server.entrypoints.tgi_shard.generations import GenerationWriter
from tgi_server.entrypoints.tgi_shard.requests import LIVENESS_ID, RequestReader
from tgi_server.frontend.output_processor import OutputProcessor
from tgi_server.planner.limits import Limits
from tgi_server.protocol import shard_wire
from tgi_server.protocol.errors import ConfigError, RequestError
from tgi_server.protocol.messages import EngineInfo, Update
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


class Shard:
    def __init__(
        self, config: Config, info: EngineInfo, limits: Limits, loop: EngineCoreLoop, url: str
    ) -> None:
        self._info = info
        self._reader = RequestReader(info, config, loop.engine.remote_calls())
        writer = GenerationWriter(self._reader.tokenizer, text_is_ids=config.server.skip_tokenizer_in_tgi)
        self._batches = Batches(loop.send, writer)
        self._budget = Budget(limits)
        self._compilations = 0
        self.calls: dict[str, Callable[[Call], Fields]] = {
            "ServiceDiscovery": lambda _: {"urls": [url]},
            "Info": self._describe,
            "Warmup": self._warmup,
            "Health": lambda _: {},  # the process ends if the engine's loop does
            "Prefill": self._prefill,
            "Decode": self._decode,
            "FilterBatch": self._filter_batch,
            "ClearCache": self._clear_cache,
        }
        loop.attach(self._listen)

    def _listen(self, update: Update) -> None:
        self._batches.record(update)
        # The router has no metric for it.
        if update.status.serving_compilations > self._compilations:
            self._compilations = update.status.serving_compilations
            logger.warning("Compilations while serving: %d.", self._compilations)

    def _describe(self, call: Call) -> Fields:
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

    def _warmup(self, call: Call) -> Fields:
        """The batch is not run: the engine warms the shapes of its own plan."""
        message, budget = call.message, self._budget
        budget.agree(message.max_input_tokens, message.max_total_tokens, message.max_prefill_tokens)
        return {
            "max_supported_total_tokens": budget.max_batch_total_tokens,
            "max_input_tokens": budget.max_input_tokens,
            "max_total_tokens": budget.max_total_tokens,
        }

    def _prefill(self, call: Call) -> Fields:
        batch = call.message.batch
        members = [self._admit(request, call) for request in batch.requests]
        running_id = call.message.cached_batch.id if call.message.HasField("cached_batch") else None
        news = self._batches.start(None if batch.id == LIVENESS_ID else batch.id, members, running_id)
        return self._report(call, batch.id, news)

    def _decode(self, call: Call) -> Fields:
        batch_ids = [batch.id for batch in call.message.batches]
        news = self._batches.advance(batch_ids)
        return self._report(call, batch_ids[0], news)

    def _filter_batch(self, call: Call) -> Fields:
        """Neither this nor clearing may fail: the router would abort."""
        batch_id = call.message.batch_id
        return self._cached_batch(call, batch_id, self._batches.keep(batch_id, call.message.request_ids))

    def _clear_cache(self, call: Call) -> Fields:
        self._batches.clear(call.message.id if call.message.HasField("id") else None)
        return {}

    def _admit(self, request: Any, call: Call) -> Member:
        member = Member(request.id)
        try:
            valid = self._reader.read(request, call.version, call.traceparent)
            member.answer = OutputProcessor(self._reader.tokenizer, valid)
        except RequestError as error:
            member.fail(str(error))
        return member

    def _report(self, call: Call, batch_id: int, news: News) -> Fields:
        total_ns = time.perf_counter_ns() - call.started_ns
        return self._cached_batch(call, batch_id, news.remaining) | {
            "generations": news.generations,
            "forward_ns": news.waited_ns,
            "decode_ns": total_ns - news.waited_ns,
            "total_ns": total_ns,
        }

    def _cached_batch(self, call: Call, batch_id: int, members: list[Member]) -> Fields:
        batch = {
            "id": batch_id,
            "request_ids": [member.router_id for member in members],
            "size": len(members),
            "max_tokens": self._budget.used_by(members, call.version),
        }
        return {"batch": batch} if members else {}


def make_server(shard: Shard) -> grpc.Server:
    limit = shard_wire.MAX_MESSAGE_BYTES
    services = [
        grpc.method_handlers_generic_handler(
            shard_wire.service_name(version),
            {
                name: _handler(shard.calls[name], method, version)
                for name, method in shard_wire.methods(version).items()
            },
        )
        for version in shard_wire.VERSIONS
    ]
    return grpc.server(
        ThreadPoolExecutor(max_workers=_THREADS),
        handlers=services,
        options=(("grpc.max_receive_message_length", limit), ("grpc.max_send_message_length", limit)),
    )


def _handler(answer: Callable[[Call], Fields], method: shard_wire.Method, version: Version) -> Any:
    def handle(message: Any, context: grpc.ServicerContext) -> Any:
        traceparent = dict(context.invocation_metadata()).get("traceparent")
        try:
            return method.response(**answer(Call(message, version, traceparent, time.perf_counter_ns())))
        except ConfigError as error:
            logger.error("%s", error)
            return context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        except RequestError as error:
            return context.abort(grpc.StatusCode.INTERNAL, str(error)[:_ERROR_CHARACTERS])

    return grpc.unary_unary_rpc_method_handler(
        handle, method.request.FromString, method.response.SerializeToString
    )
