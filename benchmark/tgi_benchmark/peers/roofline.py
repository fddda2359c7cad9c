"""A roofline estimate of this machine's best throughput, from its memory bandwidth and float32 FLOP rate."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tgi_benchmark.peers.scenarios import Scenario
from tgi_server.planner.memory import cache_bytes_per_token
from tgi_server.planner.planner import Plan

_TRIES = 12
_READ_FLOATS = 2**28  # far larger than any CPU cache
_ROWS, _SIDE = 1536, 1024
# The extensions that speed up matrix products, by torch's names.
_EXTENSIONS = ("avx_vnni", "avx512_vnni", "avx512_bf16", "amx_int8", "amx_bf16", "dot", "i8mm", "bf16")


class Roofline(NamedTuple):
    """The machine's measured peak memory bandwidth and arithmetic rate."""

    bytes_per_second: float
    flops_per_second: float

    def tokens_per_second(self, scenario: Scenario, plan: Plan, weight_bytes: int) -> float:
        """Returns the upper bound on a scenario's output throughput.

        Prefill is limited by arithmetic, and a decode step by the slower of its reads and its arithmetic.
        """
        model = plan.model
        layer_parameters = sum(linear.inputs * linear.outputs for linear in model.linears if linear.in_layer)
        attention = model.attention_flops_per_pair

        def prefill(start: int, count: int) -> float:
            return count * (2 * layer_parameters + attention * (start + count / 2)) / self.flops_per_second

        def decode(context: int) -> float:
            flops = scenario.streams * (2 * model.linear_parameters + attention * context)
            cached = scenario.system_tokens + scenario.streams * (context - scenario.system_tokens)
            read = weight_bytes + cached * cache_bytes_per_token(model, plan.device)
            return max(flops / self.flops_per_second, read / self.bytes_per_second)

        seconds = prefill(0, scenario.system_tokens)
        for start in range(
            scenario.system_tokens, scenario.max_total_tokens, scenario.input_tokens + scenario.output_tokens
        ):
            seconds += scenario.streams * prefill(start, scenario.input_tokens)
            seconds += sum(
                decode(start + scenario.input_tokens + n) for n in range(1, scenario.output_tokens)
            )
        return scenario.streams * scenario.turns * scenario.output_tokens / seconds


def instruction_sets() -> str:
    """Names the processor's widest vector instructions, and its extensions for matrix products."""
    import torch

    extensions = filter(torch.cpu.get_capabilities().get, _EXTENSIONS)
    return " ".join([torch.backends.cpu.get_cpu_capability(), *map(str.upper, extensions)])


def measure_roofline(threads: int) -> Roofline:
    """Measures both peaks with torch's own operators, and keeps the best of several tries."""
    import torch

    torch.set_num_threads(threads)
    stream, rows, weight = torch.ones(_READ_FLOATS), torch.ones(_ROWS, _SIDE), torch.ones(_SIDE, _SIDE)
    products: list[Callable[[], object]] = [lambda: rows @ weight]
    if torch.backends.mkldnn.is_available():
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, None)
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(rows, packed, None, "none", [], ""))
    reads: list[Callable[[], object]] = [
        stream.sum,
        lambda: stream.view(-1, _SIDE) @ weight[0],
        lambda: stream.dot(stream),
    ]
    return Roofline(
        4 * _READ_FLOATS / min(map(_best_seconds, reads)),
        2 * _ROWS * _SIDE**2 / min(map(_best_seconds, products)),
    )


def _best_seconds(function: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return min(times)
