"""Captures and replays CUDA graphs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _Graph(NamedTuple):
    """A captured graph, with the static buffers that it reads and writes."""

    graph: Any
    inputs: tuple[Any, ...]
    outputs: Tensor | tuple[Tensor, ...]


class GraphPool:
    """CUDA graphs that share one memory pool, with one graph for each region and input shape."""

    def __init__(self) -> None:
        self.captures = 0
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()

    def wrap(self, region: Callable[..., Any]) -> Callable[..., Any]:
        """Returns a function that captures `region` at the first call with a shape, and then replays it."""
        graphs: dict[tuple[Any, ...], _Graph] = {}

        def run(*arguments: Any) -> Any:
            key = tuple((item.shape, item.dtype) if isinstance(item, Tensor) else item for item in arguments)
            if key not in graphs:
                graphs[key], result = self._capture(region, arguments)
                return result
            graph, inputs, outputs = graphs[key]
            for buffer, argument in zip(inputs, arguments, strict=True):
                if isinstance(buffer, Tensor):
                    buffer.copy_(argument)
            graph.replay()
            return _clone_outputs(outputs)

        return run

    def _capture(self, region: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[_Graph, Any]:
        """Runs the region once and then captures it.

        Capturing computes nothing, so the first run supplies the result. It also lets libraries initialize on
        the capture stream.
        """
        self.captures += 1
        inputs = tuple(item.clone() if isinstance(item, Tensor) else item for item in arguments)
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            result = region(*inputs)
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
            outputs = region(*inputs)
        return _Graph(graph, inputs, outputs), _clone_outputs(result)


def _clone_outputs(outputs: Tensor | tuple[Tensor, ...]) -> Any:
    """Clones a graph's outputs, because any other graph in the pool may overwrite them."""
    return outputs.clone() if isinstance(outputs, Tensor) else tuple(item.clone() for item in outputs)
