"""tgi-hpu, with its defaults."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tgi_benchmark.contenders.recipe import Launch, Recipe, Running, over_http
from tgi_benchmark.machine import server_threads
from tgi_benchmark.process import HOST, free_port, started
from tgi_server.utils.version import VERSION


def launcher_command(
    model_id: str, *flags: str, launcher: str = "text-generation-launcher", warmup: str = "full"
) -> list[str]:
    return [launcher, "--model-id", model_id, *flags, "--warmup", warmup, "--hostname", HOST, "--port"]


@contextmanager
def serving(model_id: str, *flags: str, warmup: str = "full") -> Iterator[str]:
    """Its URL."""
    port = free_port()
    with started([*launcher_command(model_id, *flags, warmup=warmup), str(port)], server_threads()) as server:
        server.wait_until_ready(port, "/ready")
        yield f"http://{HOST}:{port}"


def _start(launch: Launch) -> AbstractContextManager[Running]:
    flags = "--device", "cpu", "--quantize" if launch.dtype == "int8" else "--dtype", launch.dtype
    return over_http(launcher_command(launch.model_id, *flags), launch.threads, VERSION, {"ignore_eos": True})


RECIPE = Recipe(name="tgi-hpu", dtypes={"16-bit": ("bfloat16",), "int8": ("int8",)}, start=_start)
