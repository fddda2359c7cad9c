"""Measures our server and then each peer, one at a time, on the same prompts."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec.structs import replace

from tgi_benchmark.ceiling import measure_ceiling
from tgi_benchmark.contenders import llama_cpp, openvino_pipeline, ours, transformers_serve
from tgi_benchmark.contenders.recipe import Launch, Recipe
from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.machine import server_threads
from tgi_benchmark.prompts import load_tokenizer
from tgi_benchmark.results import Comparison, Figures, Measurement, Server
from tgi_benchmark.summary import compare_with_best, summarize
from tgi_benchmark.works import WARM_UP, Work, send_work
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config

WEIGHT_BYTES = {"16-bit": 2, "int8": 1}
PEERS = {
    "llama.cpp": llama_cpp.RECIPE,
    "openvino": openvino_pipeline.RECIPE,
    "transformers": transformers_serve.RECIPE,
}
_MIB = 2**20


@dataclass(kw_only=True)
class Contest:
    model_id: str
    works: Sequence[Work]
    runs: int
    seed: int
    measurements: list[Measurement] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)

    def run(
        self, precisions: Sequence[str], peers: Mapping[str, Path | None], skipped: Collection[str]
    ) -> None:
        """`peers` has each one's program. `skipped` are formats that are not to be tried."""
        self._tokenizer, self._threads = load_tokenizer(self.model_id), server_threads()
        for name in peers:
            PEERS[name].require_installed()
        plan = create_engine_config(
            Config.from_settings(model_id=self.model_id, device="cpu", dtype="bfloat16")
        ).plan
        with progress("Measuring the machine"):
            ceiling = measure_ceiling(self._threads)
        machine = {"GB/s": ceiling.bytes_per_second / 1e9, "GFLOP/s": ceiling.flops_per_second / 1e9}
        self.figures["Machine"] = {f"{self._threads} threads": machine}
        for precision in precisions:
            own = list(self._measure(ours.RECIPE, ours.RECIPE.dtypes[precision][0], None))
            # Our int8 leaves the head in 16 bits.
            weights = sum(
                each.inputs * each.outputs * (WEIGHT_BYTES[precision] if each.in_layer else 2)
                for each in plan.model.linears
            )
            if resident := own[-1].resident_bytes:
                memory = {"Resident": (resident - plan.memory.kv_cache) / _MIB, "Weights": weights / _MIB}
                self.figures.setdefault("Engine, less its cache, MiB", {})[precision] = memory
            others = [
                measurement
                for name, program in peers.items()
                for dtype in PEERS[name].dtypes.get(precision, ())
                if dtype not in skipped
                for measurement in self._measure(PEERS[name], dtype, program)
            ]
            for work, measurement in zip(self.works, own, strict=True):
                rivals = [other for other in others if other.work == measurement.work]
                self.measurements += [measurement, *rivals]
                if (comparison := compare_with_best(measurement, rivals)) and measurement.summary:
                    limit = ceiling.tokens_per_second(work, plan, weights)
                    share = measurement.summary.output_tokens_per_second / limit
                    self.comparisons.append(replace(comparison, work=str(work), share_of_limit=share))

    def _measure(self, recipe: Recipe, dtype: str, program: Path | None) -> Iterator[Measurement]:
        """One for each work."""
        server, left = Server(name=recipe.name, dtype=dtype, threads=self._threads), list(self.works)
        try:
            with tempfile.TemporaryDirectory(prefix="tgi-peer-") as folder:
                launch = Launch(
                    model_id=self.model_id,
                    dtype=dtype,
                    threads=self._threads,
                    works=[*self.works, WARM_UP],
                    folder=Path(folder),
                    program=program,
                )
                with (
                    progress(server.label, len(left) * self.runs) as advance,
                    recipe.start(launch) as running,
                ):
                    server = replace(server, version=running.version, command=running.command)
                    warmups = [send_work(running.send, WARM_UP, self._tokenizer, str(self.seed))]
                    while left:
                        runs = []
                        for number in range(self.runs):
                            runs.append(
                                send_work(running.send, left[0], self._tokenizer, f"{self.seed} {number}")
                            )
                            advance(1)
                        yield Measurement(
                            server=server,
                            work=str(left.pop(0)),
                            summary=summarize(warmups, runs),
                            warmups=warmups,
                            runs=runs,
                            resident_bytes=_largest_resident(running.pid),
                        )
                        warmups = []
        except BenchmarkError as error:
            # The other servers' figures take minutes to get, and are worth keeping.
            yield from (Measurement(server=server, work=str(work), error=str(error)) for work in left)


def _largest_resident(pid: int) -> int | None:
    try:
        process = psutil.Process(pid)
        return max(each.memory_info().rss for each in (process, *process.children()))
    except psutil.Error:
        return None
