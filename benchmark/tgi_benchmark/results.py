"""The format of stored results. Fields may be added, but none is ever renamed, removed or redefined."""

import json
from datetime import datetime
from pathlib import Path
from typing import Literal

import msgspec

from tgi_benchmark.errors import BenchmarkError

FORMAT_VERSION = 1

Api = Literal["completions", "chat", "tgi"]
Figures = dict[str, dict[str, dict[str, float]]]  # by table, row and column
Verdict = Literal["regression", "improvement", "no change", "too noisy"]


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    """The load that was sent."""

    streams: int  # the concurrency; 0, like output_tokens, in modes that choose their own sizes
    input_tokens: int | None  # None for prompts from a file
    output_tokens: int
    runs: int
    seed: int
    requests: int | None = None  # per run; None means one per stream
    prompts_file: str | None = None
    api: Api = "completions"
    stop_at_eos: bool = False
    max_first_token_ms: float | None = None
    max_between_tokens_ms: float | None = None

    @property
    def requests_per_run(self) -> int:
        return self.requests or self.streams


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """One request's result. Times count from its scheduled send time, and token counts are the server's."""

    first_token_seconds: float | None = None
    last_token_seconds: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None
    sent_seconds: float | None = None  # after the start of its run
    longest_pause_seconds: float | None = None


class Run(msgspec.Struct, frozen=True, kw_only=True):
    """One run: its duration, and the result of each request."""

    seconds: float
    requests: list[Request]


class Distribution(msgspec.Struct, frozen=True, kw_only=True):
    mean: float
    min: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    """The metrics of a set of runs.

    `requests` and `failed_requests` include the warm-up, so no failure is hidden. No rate or time does.
    """

    requests: int
    failed_requests: int
    output_tokens_per_second: float
    time_to_first_token_ms: Distribution | None
    time_between_tokens_ms: Distribution | None
    longest_pause_ms: Distribution | None = None
    requests_per_second: float | None = None
    goodput_per_second: float | None = None  # this and the next are None without a latency target
    share_within_target: float | None = None
    warmup_requests: int | None = None
    failed_warmup_requests: int | None = None


class Server(msgspec.Struct, frozen=True, kw_only=True):
    """Identifies a measured server. What it does not report about itself is None."""

    name: str
    version: str | None = None
    dtype: str | None = None
    threads: int | None = None
    command: list[str] | None = None
    software: str | None = None  # what `version` is the version of
    device: str | None = None
    model: str | None = None

    @property
    def label(self) -> str:
        """The dtype tells a peer's precisions apart. A server that was asked has a line of its own for it."""
        return f"{self.name}, {self.dtype}" if self.dtype and self.software is None else self.name


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    """The results for one server and load: a summary, or an error if it could not be measured at all."""

    server: Server
    error: str | None = None
    summary: Summary | None = None
    warmups: list[Run] = []
    runs: list[Run] = []
    rate: float | None = None  # Poisson arrivals per second; None for a fixed concurrency
    work: str | None = None  # the scenario, in the `peers` mode
    resident_bytes: int | None = None  # in `peers`: of the server's largest process, after the runs

    @property
    def label(self) -> str:
        return self.server.label if self.rate is None else f"{self.server.label}, {self.rate:.3g}/s"

    @property
    def succeeded(self) -> bool:
        return self.summary is not None and self.summary.failed_requests == 0


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """tgi-hpu's throughput in one scenario, relative to the fastest peer and to the roofline limit."""

    best_peer: Server
    throughput_ratio: float
    work: str | None = None
    share_of_limit: float | None = None


class Ratio(msgspec.Struct, frozen=True, kw_only=True):
    """The candidate's metric divided by the baseline's, with its confidence interval."""

    figure: str
    ratio: float
    low: float
    high: float
    verdict: Verdict


class BatchRun(msgspec.Struct, frozen=True, kw_only=True):
    prefill_seconds: float
    decode_seconds: float


class Batch(msgspec.Struct, frozen=True, kw_only=True):
    """The `static` mode's runs of one batch size."""

    size: int
    runs: list[BatchRun]


class Report(msgspec.Struct, frozen=True, kw_only=True):
    """Everything that one invocation measured. `--output` stores it as JSON."""

    format_version: int = FORMAT_VERSION
    mode: Literal[
        "serving",
        "peers",
        "compare",
        "static",
        "quality",
        "host",
        "padding",
        "cost",
        "buckets",
        "experts",
        "hybrid",
        "offload",
        "speculation",
        "quantization",
        "replicas",
        "adapters",
        "training",
        "library",
        "embeddings",
        "start",
    ]
    created: datetime
    cpu: str
    model: str
    workload: Workload
    measurements: list[Measurement] = []
    comparisons: list[Comparison] = []
    figures: Figures = {}
    ratios: list[Ratio] = []
    batches: list[Batch] = []
    engine: dict[str, str] = {}  # in `static`: the engine's device and the sampling parameters

    @property
    def failed(self) -> bool:
        regressed = any(ratio.verdict == "regression" for ratio in self.ratios)
        return regressed or not all(measurement.succeeded for measurement in self.measurements)

    @property
    def passed(self) -> bool:
        return not self.failed and all(ratio.verdict != "too noisy" for ratio in self.ratios)

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"


class _Versioned(msgspec.Struct):
    format_version: int


def read_report(path: Path) -> Report:
    try:
        data = path.read_bytes()
        text = data.decode(json.detect_encoding(data))
        if (version := msgspec.json.decode(text, type=_Versioned).format_version) > FORMAT_VERSION:
            raise BenchmarkError(f"{path} has format {version}, from a later release: upgrade tgi-hpu.")
        return msgspec.json.decode(text, type=Report)
    except OSError as error:
        raise BenchmarkError(f"Cannot read {path}: {error.strerror}.") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise BenchmarkError(f"{path} is not a file that --output wrote: {error}.") from None
