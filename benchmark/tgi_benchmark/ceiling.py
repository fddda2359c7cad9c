"""What this machine could do at best, from its memory bandwidth and its float32 matrix rate."""

import time
from collections.abc import Callable
from typing import NamedTuple

from tgi_benchmark.works import Work
from tgi_server.planner.memory import cache_bytes_per_token
from tgi_server.planner.planner import Plan

_TRIES = 12
_READ_FLOATS = 2**28  # far beyond any cache
_ROWS, _SIDE = 1536, 1024


class Ceiling(NamedTuple):
    bytes_per_second: float
    flops_per_second: float

    def tokens_per_second(self, work: Work, plan: Plan, weight_bytes: int) -> float:
        """A step takes as long as its reading or its arithmetic."""
        model = plan.model
        in_layers = sum(linear.inputs * linear.outputs for linear in model.linears if linear.in_layer)
        attention = model.attention_flops_per_pair

        def prefill(start: int, count: int) -> float:
            return count * (2 * in_layers + attention * (start + count / 2)) / self.flops_per_second

        def decode(context: int) -> float:
            flops = work.streams * (2 * model.linear_parameters + attention * context)
            cached = work.system_tokens + work.streams * (context - work.system_tokens)
            read = weight_bytes + cached * cache_bytes_per_token(model, plan.device)
            return max(flops / self.flops_per_second, read / self.bytes_per_second)

        seconds = prefill(0, work.system_tokens)
        for start in range(work.system_tokens, work.longest, work.input_tokens + work.output_tokens):
            seconds += work.streams * prefill(start, work.input_tokens)
            seconds += sum(decode(start + work.input_tokens + n) for n in range(1, work.output_tokens))
        return work.streams * work.turns * work.output_tokens / seconds


def measure_ceiling(threads: int) -> Ceiling:
    """With torch's own operators, at their best of several tries."""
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
    return Ceiling(
        4 * _READ_FLOATS / min(map(_fastest, reads)), 2 * _ROWS * _SIDE**2 / min(map(_fastest, products))
    )


def _fastest(work: Callable[[], object]) -> float:
    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)
