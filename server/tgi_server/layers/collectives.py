"""The collective and point-to-point communication between the ranks of a replica.

All-reduce and all-gather run inside a step. They are torch operators, so that a compiler or a graph recorder
treats each as one node.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from tgi_server.config.parallel import RankInfo

# A peer may be compiling, or downloading. The supervisor tells a slow one from a dead one.
PEER_TIMEOUT = timedelta(days=7)

_joined: "Collectives"


class Collectives:
    """A device's torch.distributed backend. `sum` and `stack` span the ranks of one pipeline stage."""

    def __init__(self, backend: str) -> None:
        self.tensor_rank, self.tensor_size = 0, 1
        self._backend = backend
        self._tensor_group: Any = None
        self._is_disabled = False

    def join(self, store: Any, rank_info: RankInfo) -> None:
        global _joined
        parallel, _joined = rank_info.parallel, self
        distributed.init_process_group(
            self._backend,
            store=store,
            rank=rank_info.rank,
            world_size=parallel.replica_size,
            timeout=PEER_TIMEOUT,
        )
        self.tensor_rank, self.tensor_size = rank_info.tensor_rank, parallel.tensor
        if parallel.tensor > 1 and parallel.pipeline > 1:
            firsts = range(0, parallel.replica_size, parallel.tensor)
            stages = [
                distributed.new_group([*range(at, at + parallel.tensor)], PEER_TIMEOUT) for at in firsts
            ]
            self._tensor_group = stages[rank_info.pipeline_rank]

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Skips all-reduce and all-gather, so that one rank can run a step alone in order to compile it."""
        self._is_disabled = True
        try:
            yield
        finally:
            self._is_disabled = False

    def sum(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        self._prepare()
        if not self._is_disabled:
            distributed.all_reduce(total, group=self._tensor_group)
        return total

    def stack(self, values: Tensor) -> Tensor:
        """Returns all ranks' values, as [ranks, ...]. Gaudi's bridge gathers only by concatenation."""
        values = values.contiguous()
        # gloo fills it on a thread of its own, which is not in inference mode.
        with torch.inference_mode(False):
            gathered = values.new_zeros((self.tensor_size * len(values), *values.shape[1:]))
        self._prepare()
        if not self._is_disabled:
            distributed.all_gather_into_tensor(gathered, values, group=self._tensor_group)
        return gathered.view(self.tensor_size, *values.shape)

    def send(self, values: Tensor, rank: int) -> None:
        self._prepare()
        distributed.send(values, rank)

    def receive(self, buffer: Tensor, rank: int) -> None:
        self._prepare()
        distributed.recv(buffer, rank)

    def _prepare(self) -> None:
        """Called before each exchange."""


class OrderedCollectives(Collectives):
    """Sums in rank order. A ring's order depends on an element's index, and so on a request's neighbours."""

    def sum(self, values: Tensor) -> Tensor:
        first, *others = self.stack(values)
        return sum(others, first)


def _gather_columns(values: Tensor, tensor_size: int) -> Tensor:
    return torch.cat(_joined.stack(values).unbind(), -1)


def local_columns(gathered: Tensor) -> Tensor:
    """Returns this rank's part of a tensor that is laid out like the result of `all_gather`."""
    return gathered.chunk(_joined.tensor_size, -1)[_joined.tensor_rank].contiguous()


_OPERATORS = torch.library.Library("tgi_ranks", "DEF")
_OPERATORS.define("all_reduce(Tensor values) -> Tensor")
_OPERATORS.define("all_gather(Tensor values, int tensor_size) -> Tensor")
_OPERATORS.impl("all_reduce", lambda values: _joined.sum(values), "CompositeExplicitAutograd")
_OPERATORS.impl("all_gather", _gather_columns, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tgi_ranks::all_reduce", lambda values: values.new_empty(values.shape), lib=_OPERATORS
)
torch.library.register_fake(
    "tgi_ranks::all_gather",
    lambda values, tensor_size: values.new_empty((*values.shape[:-1], tensor_size * values.shape[-1])),
    lib=_OPERATORS,
)

all_reduce = torch.ops.tgi_ranks.all_reduce.default
all_gather = torch.ops.tgi_ranks.all_gather.default
