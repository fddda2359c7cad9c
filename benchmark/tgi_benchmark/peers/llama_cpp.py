"""Runs llama.cpp's server, from a binary that the user supplies."""

import subprocess
from contextlib import AbstractContextManager

from tgi_benchmark.errors import one_line
from tgi_benchmark.peers.backend import Backend, LaunchConfig, RunningServer, start_http_server
from tgi_benchmark.process import HOST


def _start(launch: LaunchConfig) -> AbstractContextManager[RunningServer]:
    from tgi_benchmark.peers.gguf_export import export

    weights = launch.converted_weights(".gguf", lambda path: export(launch.model_id, path, launch.dtype))
    slots, max_total_tokens = (
        max(scenario.streams for scenario in launch.scenarios),
        max(scenario.max_total_tokens for scenario in launch.scenarios),
    )
    command = [
        *(str(launch.program), "--model", str(weights), "--threads", str(launch.threads)),
        *("--parallel", str(slots), "--ctx-size", str(slots * (max_total_tokens // 256 + 1) * 256)),
        *("--host", HOST, "--port"),
    ]
    banner = subprocess.run([command[0], "--version"], capture_output=True, text=True, errors="replace")
    version = one_line((banner.stderr or banner.stdout).partition("\n")[0], 80)
    return start_http_server(command, launch.threads, version, {"ignore_eos": True, "cache_prompt": True})


BACKEND = Backend(
    name="llama.cpp",
    dtypes={"16-bit": ("f16", "bf16"), "int8": ("q8_0",), "int4": ("q4_0",)},
    start=_start,
    extra_modules=("gguf",),
)
