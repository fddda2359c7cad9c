"""The `start` mode: measures the time from launch to the first token, always with an empty compile cache."""

import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError, last_line
from tgi_benchmark.load import request_json
from tgi_benchmark.process import start_server


def measure_start(model_id: str, runs: int) -> dict[str, dict[str, float]]:
    rows = {}
    with tempfile.TemporaryDirectory() as scratch, progress("Measuring", runs) as advance:
        artifact, server = (
            f"{scratch}/artifact",
            Path(sysconfig.get_path("scripts"), "text-generation-server"),
        )
        export = subprocess.run(
            [server, "export", artifact, "--model-id", model_id], capture_output=True, text=True
        )
        if export.returncode:
            raise BenchmarkError(f"The export failed: {last_line(export.stderr)}")
        for number in range(1, runs + 1):
            plain, exported = map(_seconds_to_first_token, (model_id, artifact))
            rows[f"run {number}"] = {"Checkpoint": plain, "Artifact": exported, "Ratio": plain / exported}
            advance(1)
    return rows


def _seconds_to_first_token(model_id: str) -> float:
    started = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as cache,
        start_server(model_id, "--compile-cache", cache, warmup="early") as url,
    ):
        request_json(f"{url}/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 1}})
        return time.perf_counter() - started
