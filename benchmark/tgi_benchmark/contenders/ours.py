"""tgi-hpu, with its defaults."""

from contextlib import AbstractContextManager

from tgi_benchmark.contenders.recipe import Launch, Recipe, Running, over_http
from tgi_benchmark.process import HOST
from tgi_protocol import VERSION


def launcher_command(model_id: str, *flags: str, launcher: str = "text-generation-launcher") -> list[str]:
    return [launcher, "--model-id", model_id, *flags, "--warmup", "full", "--hostname", HOST, "--port"]


def _start(launch: Launch) -> AbstractContextManager[Running]:
    flags = "--device", "cpu", "--quantize" if launch.dtype == "int8" else "--dtype", launch.dtype
    return over_http(launcher_command(launch.model_id, *flags), launch.threads, VERSION, {"ignore_eos": True})


RECIPE = Recipe(name="tgi-hpu", dtypes={"16-bit": ("bfloat16",), "int8": ("int8",)}, start=_start)
