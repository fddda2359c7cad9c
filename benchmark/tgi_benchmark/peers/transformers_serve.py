"""Runs `transformers serve` with continuous batching. The flags are those of transformers 5.27."""

import json
import math
from contextlib import AbstractContextManager
from importlib.metadata import version

from tgi_benchmark.peers.backend import Backend, LaunchConfig, RunningServer, start_http_server
from tgi_benchmark.process import HOST

_BLOCK_SIZE = 128


def _start(launch: LaunchConfig) -> AbstractContextManager[RunningServer]:
    # It admits no prompt once its cache is nearly full, so give it twice the blocks that the streams need.
    needed = max(
        scenario.streams * (math.ceil(scenario.max_total_tokens / _BLOCK_SIZE) + 1)
        for scenario in launch.scenarios
    )
    command = [
        *("transformers", "serve", launch.model_id, "--device", "cpu", "--dtype", launch.dtype),
        "--continuous-batching",
        *("--cb-block-size", str(_BLOCK_SIZE), "--cb-num-blocks", str(max(128, 2 * needed))),
        # On the CPU, each token attends under a mask to every request in its step. The default of 8192 tokens
        # wastes time on that, and a much smaller step underuses the linear layers.
        *("--cb-max-batch-tokens", "512", "--host", HOST, "--port"),
    ]
    # It rejects `ignore_eos`, and its batching ignores `min_new_tokens`, so use an EOS id that never matches.
    exact_length = {"generation_config": json.dumps({"eos_token_id": -1})}
    return start_http_server(command, launch.threads, version("transformers"), exact_length)


# It has no int8 on the CPU. Without hardware for 16 bits, float32 is by far its fastest.
BACKEND = Backend(
    name="transformers serve",
    dtypes={"16-bit": ("float32", "bfloat16")},
    start=_start,
    extra_modules=("accelerate", "fastapi", "openai"),
)
