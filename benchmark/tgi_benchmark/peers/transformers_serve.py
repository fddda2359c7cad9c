"""`transformers serve`, with continuous batching. The flags are those of transformers 5.27."""

import json
import math
from contextlib import AbstractContextManager
from importlib.metadata import version

from tgi_benchmark.contenders.recipe import Launch, Recipe, Running, over_http
from tgi_benchmark.process import HOST

_BLOCK_SIZE = 128


def _start(launch: Launch) -> AbstractContextManager[Running]:
    # It admits no prompt once its cache is nearly full, so the cache is twice what the streams can hold.
    needed = max(work.streams * (math.ceil(work.longest / _BLOCK_SIZE) + 1) for work in launch.works)
    command = [
        *("transformers", "serve", launch.model_id, "--device", "cpu", "--dtype", launch.dtype),
        "--continuous-batching",
        *("--cb-block-size", str(_BLOCK_SIZE), "--cb-num-blocks", str(max(128, 2 * needed))),
        # On the CPU each token of a step attends, under a mask, to every request in the step. Its
        # default of 8192 spends more on that, and a much smaller step leaves the linear layers underfed.
        *("--cb-max-batch-tokens", "512", "--host", HOST, "--port"),
    ]
    # It refuses `ignore_eos`, and its batching ignores `min_new_tokens`; a negative id matches no token.
    exact_length = {"generation_config": json.dumps({"eos_token_id": -1})}
    return over_http(command, launch.threads, version("transformers"), exact_length)


# It has no int8 on the CPU. Without hardware for 16 bits, float32 is by far its fastest.
RECIPE = Recipe(
    name="transformers serve",
    dtypes={"16-bit": ("float32", "bfloat16")},
    start=_start,
    extra_modules=("accelerate", "fastapi", "openai"),
)
