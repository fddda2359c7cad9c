"""Static mode: whole batches on a running engine, with no HTTP and no detokenizing."""

import contextlib
import queue
import random
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

import grpc
from msgspec.structs import replace

from tgi_benchmark.display import progress, warn
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Batch, BatchRun
from tgi_server.config.config import Config
from tgi_server.frontend.options import Dialect, Options
from tgi_server.frontend.validation import Validator
from tgi_server.protocol import rpc
from tgi_server.protocol.errors import RequestError
from tgi_server.protocol.messages import FIRST_GUEST_ID, Command, EngineInfo, Request, Update

_DIALECT = Dialect(
    prompt_field="--sequence-length", length_field="--decode-length", top_n_field="--top-n-tokens"
)
_INFO_SECONDS = 60


class EngineConnection:
    """A guest's stream to a running engine, beside the router's."""

    def __init__(self, channel: grpc.Channel) -> None:
        info = rpc.signature(rpc.EngineCalls.info)
        call = channel.unary_unary(rpc.method_path(info.name), rpc.encode, info.decode_result)
        self.info: EngineInfo = call((), timeout=_INFO_SECONDS)
        self.has_other_work = False
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        join = channel.stream_stream(rpc.method_path(rpc.JOIN), rpc.encode_command, rpc.decode_update)
        self._updates: Iterator[Update] = join(iter(self._commands.get, None))

    def close(self) -> None:
        self._commands.put(None)

    def wait_until_warm(self) -> None:
        """Waits for all buckets, or a step would be padded to a larger one or wait for a compilation."""
        if next(self._updates).status.warmup_progress < 1:
            with progress("Waiting for the engine's warmup to end"):
                next(update for update in self._updates if update.status.warmup_progress >= 1)

    def run(self, requests: Sequence[Request]) -> BatchRun:
        """Runs one batch. Each interval between updates counts for the kind of step that ends it."""
        live, seconds = {request.id for request in requests}, {"prefill": 0.0, "decode": 0.0}
        last = time.perf_counter()
        self._commands.put(Command(submit=tuple(requests)))
        while live:
            update = next(self._updates)
            if update.step is not None:
                now = time.perf_counter()
                seconds[update.step.kind], last = seconds[update.step.kind] + now - last, now
            for output in update.outputs:
                self.has_other_work |= output.request_id not in live
                if output.error is not None and output.request_id in live:
                    raise BenchmarkError(f"The engine failed a request: {output.error}")
                if output.finish_reason is not None:
                    live.discard(output.request_id)
        return BatchRun(prefill_seconds=seconds["prefill"], decode_seconds=seconds["decode"])


@contextlib.contextmanager
def attach(path: Path) -> Iterator[EngineConnection]:
    try:
        with (
            grpc.insecure_channel(f"unix://{quote(str(path.absolute()))}", rpc.CHANNEL_OPTIONS) as channel,
            contextlib.closing(EngineConnection(channel)) as engine,
        ):
            yield engine
    except grpc.RpcError as error:
        raise BenchmarkError(
            f"No engine answers at {path} ({error.code().name.lower()}): run this beside a launcher that has "
            "logged Connected, as its user, and give -m if it has a --shard-uds-path."
        ) from None


def measure_batches(
    engine: EngineConnection,
    sizes: Sequence[int],
    length: int,
    options: Options,
    *,
    warmups: int,
    runs: int,
    seed: int,
) -> list[Batch]:
    info, chance = engine.info, random.Random(seed)
    try:
        validator = Validator.for_engine(info, Config.from_settings(model_id=info.model_id))
        pattern = validator.validate(0, [0] * length, options, _DIALECT).request
    except RequestError as error:
        raise BenchmarkError(f"{error}.") from None

    def request() -> Request:
        return replace(
            pattern,
            id=FIRST_GUEST_ID + secrets.randbits(60),
            prompt_ids=tuple(chance.choices(range(info.vocab_size), k=length)),
            sampling=replace(pattern.sampling, seed=chance.getrandbits(64)),
            cache_salt=secrets.token_hex(8),
        )

    engine.wait_until_warm()
    batches = []
    for size in sizes:
        with progress(f"Batch size {size}", warmups + runs) as advance:
            results = []
            for _ in range(warmups + runs):
                results.append(engine.run([request() for _ in range(size)]))
                advance(1)
        batches.append(Batch(size=size, runs=results[warmups:]))
    if engine.has_other_work:
        warn("the engine served other requests meanwhile, which lowered these figures.")
    return batches


def largest_batch(info: EngineInfo, tokens: int) -> int:
    """Returns how many requests of that many tokens the engine runs at once."""
    return min(info.max_batch_size, info.max_batch_total_tokens // tokens)
