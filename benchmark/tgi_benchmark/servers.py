"""The servers that `peers` starts, and the settings that each one gets."""

import importlib.util
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.results import Workload

HOST = "127.0.0.1"
DTYPES = ("float32", "bfloat16", "float16")


@dataclass(frozen=True, kw_only=True)
class Launch:
    model_id: str
    port: int
    dtype: str | None  # None leaves the choice to the server
    workload: Workload


@dataclass(frozen=True, kw_only=True)
class Recipe:
    name: str
    distribution: str  # the package whose version is recorded
    command: Callable[[Launch], list[str]]
    ready_path: str
    exact_length_fields: Mapping[str, object]
    dtypes: tuple[str, ...] = ()
    extra_modules: tuple[str, ...] = ()

    def require_installed(self) -> None:
        if missing := [module for module in self.extra_modules if importlib.util.find_spec(module) is None]:
            raise BenchmarkError(
                f'{self.name} needs {", ".join(missing)}: run `pip install ".[benchmark]"` in the checkout.'
            )


def _launcher_command(launch: Launch) -> list[str]:
    return [
        "text-generation-launcher",
        *("--model-id", launch.model_id),
        *("--hostname", HOST, "--port", str(launch.port)),
        *("--warmup", "full"),
    ]


def _transformers_command(launch: Launch) -> list[str]:
    workload = launch.workload
    block_size = 128
    blocks_per_stream = math.ceil(((workload.input_tokens or 0) + workload.output_tokens) / block_size) + 1
    # It admits no prompt once its cache is nearly full, so the cache is twice what the streams can hold.
    blocks = max(128, 2 * workload.streams * blocks_per_stream)
    return [
        *("transformers", "serve", launch.model_id),
        *("--host", HOST, "--port", str(launch.port)),
        *("--device", "cpu", "--dtype", launch.dtype or "auto"),
        "--continuous-batching",
        *("--cb-block-size", str(block_size), "--cb-num-blocks", str(blocks)),
        # On the CPU each token of a step attends, under a mask, to every request in the step. Its
        # default of 8192 spends more on that, and a much smaller step leaves the linear layers underfed.
        *("--cb-max-batch-tokens", "512"),
    ]


OURS = Recipe(
    name="tgi-hpu",
    distribution="tgi-hpu",
    command=_launcher_command,
    ready_path="/ready",
    exact_length_fields={"ignore_eos": True},
)

PEERS = (
    Recipe(
        name="transformers serve",
        distribution="transformers",
        command=_transformers_command,
        ready_path="/health",
        # It refuses `ignore_eos`, and its batching ignores `min_new_tokens`; a negative id matches no token.
        exact_length_fields={"generation_config": json.dumps({"eos_token_id": -1})},
        dtypes=DTYPES,
        extra_modules=("accelerate", "fastapi", "openai"),
    ),
)
