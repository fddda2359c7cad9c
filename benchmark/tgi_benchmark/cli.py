"""`text-generation-benchmark`."""

import argparse
import secrets
import signal
import sys
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import urlsplit

from tgi_benchmark.arguments import build_parser
from tgi_benchmark.display import show_report
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.load import Endpoint
from tgi_benchmark.machine import cpu_name
from tgi_benchmark.measure import measure
from tgi_benchmark.peers import measure_all
from tgi_benchmark.prompts import load_tokenizer, make_prompts
from tgi_benchmark.results import Report, Server, Workload
from tgi_benchmark.servers import DTYPES
from tgi_benchmark.summary import compare_with_best


def main(argv: Sequence[str] | None = None) -> int:
    arguments = build_parser().parse_args(argv)
    # SIGTERM unwinds as Ctrl-C does, which stops a server that was started here.
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        report = _run(arguments)
        show_report(report)
        if arguments.output:
            _store(report, arguments.output)
    except BenchmarkError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
    return 0 if all(measurement.succeeded for measurement in report.measurements) else 1


def _run(arguments: argparse.Namespace) -> Report:
    workload = Workload(
        streams=arguments.streams,
        input_tokens=arguments.input_tokens,
        output_tokens=arguments.output_tokens,
        runs=arguments.runs,
        # A fixed default would find the last invocation's prompts in the server's prefix cache.
        seed=secrets.randbits(32) if arguments.seed is None else arguments.seed,
    )
    prompts = make_prompts(load_tokenizer(arguments.model), workload)
    if arguments.mode == "serving":
        # Results get shared, so a password in the URL stays out of the name.
        server = Server(name=urlsplit(arguments.url).netloc.rpartition("@")[2])
        measurements = [measure(server, Endpoint(arguments.url), workload, prompts)]
    else:
        measurements = measure_all(arguments.model, arguments.peer_dtype or DTYPES, workload, prompts)
    return Report(
        mode=arguments.mode,
        created=datetime.now(timezone.utc).replace(microsecond=0),
        cpu=cpu_name(),
        model=arguments.model,
        workload=workload,
        comparison=compare_with_best(measurements[0], measurements[1:]),
        measurements=measurements,
    )


def _store(report: Report, path: Path) -> None:
    try:
        path.write_bytes(report.to_json())
    except OSError as error:
        raise BenchmarkError(f"Cannot write {path}: {error.strerror}.") from error
