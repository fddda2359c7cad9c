"""The stored format. Fields may be added; none is ever renamed, removed or given a new meaning."""

from datetime import datetime
from typing import Literal

import msgspec

FORMAT_VERSION = 1


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    streams: int
    input_tokens: int
    output_tokens: int
    runs: int
    seed: int


class Request(msgspec.Struct, frozen=True, kw_only=True):
    """Times count from the sending of the request. Token counts are the server's own."""

    first_token_seconds: float | None = None
    last_token_seconds: float | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    error: str | None = None


class Run(msgspec.Struct, frozen=True, kw_only=True):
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
    """The two counts include the warm-up, so that no failure goes unreported. The figures do not."""

    requests: int
    failed_requests: int
    output_tokens_per_second: float
    time_to_first_token_ms: Distribution | None
    time_between_tokens_ms: Distribution | None


class Server(msgspec.Struct, frozen=True, kw_only=True):
    """Only a server that the benchmark started itself has more than a name."""

    name: str
    version: str | None = None
    dtype: str | None = None
    threads: int | None = None
    command: list[str] | None = None

    @property
    def label(self) -> str:
        return f"{self.name}, {self.dtype}" if self.dtype else self.name


class Measurement(msgspec.Struct, frozen=True, kw_only=True):
    """Has either an error, when the server could not be measured at all, or a summary."""

    server: Server
    error: str | None = None
    summary: Summary | None = None
    warmups: list[Run] = []
    runs: list[Run] = []

    @property
    def succeeded(self) -> bool:
        return self.summary is not None and self.summary.failed_requests == 0


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    best_peer: Server
    throughput_ratio: float


class Report(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    mode: Literal["serving", "peers"]
    created: datetime
    cpu: str
    model: str
    workload: Workload
    comparison: Comparison | None = None
    measurements: list[Measurement]

    def to_json(self) -> bytes:
        return msgspec.json.format(msgspec.json.encode(self), indent=2) + b"\n"
