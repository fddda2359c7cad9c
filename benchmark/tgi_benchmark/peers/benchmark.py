"""Measures tgi-hpu and then each peer, one at a time, on the same prompts."""

import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil
from msgspec.structs import replace

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.peers import llama_cpp, openvino_pipeline, transformers_serve
from tgi_benchmark.peers.backend import TGI_HPU, Backend, LaunchConfig, precision_setting
from tgi_benchmark.peers.roofline import instruction_sets, measure_roofline
from tgi_benchmark.peers.scenarios import WARMUP_SCENARIO, Scenario, run_scenario
from tgi_benchmark.process import server_threads, wait_until_idle
from tgi_benchmark.prompts import load_tokenizer
from tgi_benchmark.results import Comparison, Figures, Measurement, Server
from tgi_benchmark.summary import compare_with_best, summarize
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config

PRECISIONS = tuple(TGI_HPU.dtypes)
PEERS = {
    "llama.cpp": llama_cpp.BACKEND,
    "openvino": openvino_pipeline.BACKEND,
    "transformers": transformers_serve.BACKEND,
}
_MIB = 2**20


@dataclass(kw_only=True)
class PeerBenchmark:
    """One invocation of the `peers` mode: its settings, and the results that `run` collects."""

    model_id: str
    scenarios: Sequence[Scenario]
    runs: int
    seed: int
    weights_folder: Path | None = None  # keeps the peers' converted weights for later invocations
    measurements: list[Measurement] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    figures: Figures = field(default_factory=dict)

    def run(
        self, precisions: Sequence[str], peers: Mapping[str, Path | None], skipped: Collection[str]
    ) -> None:
        """Measures every precision.

        `peers` maps each peer to its executable, and `skipped` lists formats to omit.
        """
        self._tokenizer, self._threads = load_tokenizer(self.model_id), server_threads()
        for name in peers:
            PEERS[name].require_installed()
        with progress("Measuring the machine"):
            roofline = measure_roofline(self._threads)
        machine = {"GB/s": roofline.bytes_per_second / 1e9, "GFLOP/s": roofline.flops_per_second / 1e9}
        self.figures["Machine"] = {f"{self._threads} threads, {instruction_sets()}": machine}
        for precision in precisions:
            [dtype] = TGI_HPU.dtypes[precision]
            config = Config.from_settings(model_id=self.model_id, device="cpu", **precision_setting(dtype))
            plan, our_results = create_engine_config(config).plan, list(self._measure(TGI_HPU, dtype, None))
            weights = sum(map(plan.device.linear_bytes, plan.model.linears))
            if resident := our_results[-1].resident_bytes:
                memory = {"Resident": (resident - plan.memory.kv_cache) / _MIB, "Weights": weights / _MIB}
                self.figures.setdefault("Engine, less its cache, MiB", {})[precision] = memory
            peer_results = [
                measurement
                for name, program in peers.items()
                for dtype in PEERS[name].dtypes.get(precision, ())
                if dtype not in skipped
                for measurement in self._measure(PEERS[name], dtype, program)
            ]
            for scenario, measurement in zip(self.scenarios, our_results, strict=True):
                scenario_peers = [other for other in peer_results if other.work == measurement.work]
                self.measurements += [measurement, *scenario_peers]
                if (comparison := compare_with_best(measurement, scenario_peers)) and measurement.summary:
                    limit = roofline.tokens_per_second(scenario, plan, weights)
                    share = measurement.summary.output_tokens_per_second / limit
                    self.comparisons.append(replace(comparison, work=str(scenario), share_of_limit=share))

    def _measure(self, backend: Backend, dtype: str, program: Path | None) -> Iterator[Measurement]:
        """Starts one server and yields a measurement for each scenario."""
        server = Server(name=backend.name, dtype=dtype, threads=self._threads)
        remaining = list(self.scenarios)
        try:
            with tempfile.TemporaryDirectory(prefix="tgi-peer-") as folder:
                launch = LaunchConfig(
                    model_id=self.model_id,
                    dtype=dtype,
                    threads=self._threads,
                    scenarios=[*self.scenarios, WARMUP_SCENARIO],
                    folder=self.weights_folder or Path(folder),
                    program=program,
                )
                with (
                    progress(server.label, len(remaining) * self.runs) as advance,
                    backend.start(launch) as running,
                ):
                    server = replace(server, version=running.version, command=running.command)
                    warmups = [run_scenario(running.send, WARMUP_SCENARIO, self._tokenizer, str(self.seed))]
                    wait_until_idle(running.pid)
                    while remaining:
                        runs = []
                        for number in range(self.runs):
                            seed = f"{self.seed} {number}"
                            runs.append(run_scenario(running.send, remaining[0], self._tokenizer, seed))
                            advance(1)
                        yield Measurement(
                            server=server,
                            work=str(remaining.pop(0)),
                            summary=summarize(warmups, runs),
                            warmups=warmups,
                            runs=runs,
                            resident_bytes=_max_resident_bytes(running.pid),
                        )
                        warmups = []
        except BenchmarkError as error:
            # Record the failure and continue, because the other servers' results took minutes to collect.
            yield from (
                Measurement(server=server, work=str(scenario), error=str(error)) for scenario in remaining
            )


def _max_resident_bytes(pid: int) -> int | None:
    """Returns the largest resident memory among a process and its children."""
    wait_until_idle(pid)  # the engine faults its whole cache in only while it has no requests
    try:
        process = psutil.Process(pid)
        return max(each.memory_info().rss for each in (process, *process.children()))
    except psutil.Error:
        return None
