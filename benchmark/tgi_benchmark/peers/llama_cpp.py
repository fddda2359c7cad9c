"""llama.cpp's server, as the user built it."""

import subprocess
from contextlib import AbstractContextManager

from tgi_benchmark.contenders.recipe import Launch, Recipe, Running, over_http
from tgi_benchmark.errors import one_line
from tgi_benchmark.process import HOST


def _start(launch: Launch) -> AbstractContextManager[Running]:
    from tgi_benchmark.contenders.gguf_export import export

    weights = launch.folder / "model.gguf"
    export(launch.model_id, weights, launch.dtype)
    slots, longest = max(work.streams for work in launch.works), max(work.longest for work in launch.works)
    command = [
        *(str(launch.program), "--model", str(weights), "--threads", str(launch.threads)),
        *("--parallel", str(slots), "--ctx-size", str(slots * (longest // 256 + 1) * 256)),
        *("--host", HOST, "--port"),
    ]
    banner = subprocess.run([command[0], "--version"], capture_output=True, text=True, errors="replace")
    version = one_line((banner.stderr or banner.stdout).partition("\n")[0], 80)
    return over_http(command, launch.threads, version, {"ignore_eos": True, "cache_prompt": True})


RECIPE = Recipe(
    name="llama.cpp",
    dtypes={"16-bit": ("f16", "bf16"), "int8": ("q8_0",)},
    start=_start,
    extra_modules=("gguf",),
)
