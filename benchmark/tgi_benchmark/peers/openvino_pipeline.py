"""Runs OpenVINO GenAI's continuous batching in a separate environment, without any HTTP overhead."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tgi_benchmark.errors import BenchmarkError, last_line
from tgi_benchmark.peers.backend import Backend, LaunchConfig, RunningServer
from tgi_benchmark.results import Request, Run, Workload

_WORKER = Path(__file__).with_name("openvino_worker.py")
# These turn off the telemetry of OpenVINO, and of NNCF, which quantizes for it.
_NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1"}


def _export(launch: LaunchConfig, folder: Path) -> None:
    command = [str(launch.program), "-m", "optimum.commands.optimum_cli", "export", "openvino"]
    command += ["--model", launch.model_id, "--task", "text-generation-with-past"]
    if launch.dtype == "int4":  # its default groups of 128 do not divide every model's width
        command += ["--group-size", "64", "--ratio", "1"]
    command += ["--weight-format", launch.dtype, str(folder)]
    exported = subprocess.run(command, env=os.environ | _NO_TELEMETRY, capture_output=True, text=True)
    if exported.returncode:
        raise BenchmarkError(f"optimum-cli cannot export the model: {last_line(exported.stderr)}")


@contextlib.contextmanager
def _start(launch: LaunchConfig) -> Iterator[RunningServer]:
    weights = str(launch.converted_weights(".openvino", lambda folder: _export(launch, folder)))
    # -I keeps the worker's folder off its import path.
    command = [str(launch.program), "-I", str(_WORKER), weights, str(launch.threads)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, env=os.environ | _NO_TELEMETRY, stderr=log, **pipes) as worker,
    ):

        def reply() -> Any:
            assert worker.stdout is not None
            if line := worker.stdout.readline():
                return json.loads(line)
            log.seek(0)
            raise BenchmarkError(f"OpenVINO stopped: {last_line(log.read())}")

        def send(workload: Workload, prompts: list[str]) -> tuple[Run, list[str]]:
            print(json.dumps([prompts, workload.output_tokens]), file=worker.stdin, flush=True)
            seconds, counts, answers = reply()
            requests = [
                Request(output_tokens=n, error=None if n == workload.output_tokens else f"{n} output tokens")
                for n in counts
            ]
            return Run(seconds=seconds, requests=requests), answers

        try:
            yield RunningServer(send, command, reply(), worker.pid)
        finally:
            worker.kill()


BACKEND = Backend(
    name="OpenVINO GenAI", dtypes={"16-bit": ("fp16",), "int8": ("int8",), "int4": ("int4",)}, start=_start
)
