"""CUDA graphs: one for each region and shape, all in one memory pool."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Graph(NamedTuple):
    graph: Any
    inputs: tuple[Any, ...]
    outputs: Tensor | tuple[Tensor, ...]


class GraphPool:
    def __init__(self) -> None:
        self.captures = 0
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def wrap(self, region: Callable[..., Any]) -> Callable[..., Any]:
        graphs: dict[tuple[Any, ...], _Graph] = {}

        def run(*arguments: Any) -> Any:
            key = tuple((each.shape, each.dtype) if isinstance(each, Tensor) else each for each in arguments)
            if key not in graphs:
                graphs[key], result = self._capture(region, arguments)
                return result
            graph, inputs, outputs = graphs[key]
            for buffer, argument in zip(inputs, arguments, strict=True):
                if isinstance(buffer, Tensor):
                    buffer.copy_(argument)
            graph.replay()
            return _copy(outputs)

        return run

    def _capture(self, region: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[_Graph, Any]:
        """A capture computes nothing. The run before it does, and lets libraries set up on the stream."""
        self.captures += 1
        inputs = tuple(each.clone() if isinstance(each, Tensor) else each for each in arguments)
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = region(*inputs)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            outputs = region(*inputs)
        return _Graph(graph, inputs, outputs), _copy(result)


def _copy(outputs: Tensor | tuple[Tensor, ...]) -> Any:
    """Any graph of the pool may write where another's outputs lie."""
    return outputs.clone() if isinstance(outputs, Tensor) else tuple(each.clone() for each in outputs)
