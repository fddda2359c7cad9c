"""What the ranks of a replica do together.

The two that run inside a step are torch operators, so that a compiler or a recorder takes each as one.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from tgi_server.config.parallel import RankInfo

# A peer may be compiling, or downloading. It is the launcher that tells a slow one from a dead one.
PATIENCE = timedelta(days=7)

_joined: "Collectives"


class Collectives:
    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._shards: Any = None
        self._count = 1
        self._is_muted = False

    def join(self, store: Any, rank_info: RankInfo) -> None:
        global _joined
        parallel, _joined = rank_info.parallel, self
        distributed.init_process_group(
            self._backend,
            store=store,
            rank=rank_info.rank,
            world_size=parallel.replica_size,
            timeout=PATIENCE,
        )
        self._count = parallel.tensor
        if parallel.tensor > 1 and parallel.pipeline > 1:
            firsts = range(0, parallel.replica_size, parallel.tensor)
            stages = [distributed.new_group([*range(at, at + parallel.tensor)], PATIENCE) for at in firsts]
            self._shards = stages[rank_info.pipeline_rank]

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        """A step can then run on one rank alone, to compile it."""
        self._is_muted = True
        try:
            yield
        finally:
            self._is_muted = False

    def sum(self, values: Tensor) -> Tensor:
        total = values.clone(memory_format=torch.contiguous_format)
        self._prepare()
        if not self._is_muted:
            distributed.all_reduce(total, group=self._shards)
        return total

    def stack(self, values: Tensor) -> Tensor:
        """[shards, ...]. The bridge gathers by concatenation alone."""
        values = values.contiguous()
        # gloo fills it on a thread of its own, which is not in inference mode.
        with torch.inference_mode(False):
            gathered = values.new_zeros((self._count * len(values), *values.shape[1:]))
        self._prepare()
        if not self._is_muted:
            distributed.all_gather_into_tensor(gathered, values, group=self._shards)
        return gathered.view(self._count, *values.shape)

    def send(self, values: Tensor, rank: int) -> None:
        self._prepare()
        distributed.send(values, rank)

    def receive(self, buffer: Tensor, rank: int) -> None:
        self._prepare()
        distributed.recv(buffer, rank)

    def _prepare(self) -> None:
        """Comes before each exchange."""


class OrderedCollectives(Collectives):
    """A ring adds in an order that depends on an element's place, and so on a request's neighbours."""

    def sum(self, values: Tensor) -> Tensor:
        first, *others = self.stack(values)
        return sum(others, first)


def _joined_columns(values: Tensor, shards: int) -> Tensor:
    return torch.cat(_joined.stack(values).unbind(), -1)


_OPERATORS = torch.library.Library("tgi_ranks", "DEF")
_OPERATORS.define("all_reduce(Tensor values) -> Tensor")
_OPERATORS.define("all_gather(Tensor values, int shards) -> Tensor")
_OPERATORS.impl("all_reduce", lambda values: _joined.sum(values), "CompositeExplicitAutograd")
_OPERATORS.impl("all_gather", _joined_columns, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tgi_ranks::all_reduce", lambda values: values.new_empty(values.shape), lib=_OPERATORS
)
torch.library.register_fake(
    "tgi_ranks::all_gather",
    lambda values, shards: values.new_empty((*values.shape[:-1], shards * values.shape[-1])),
    lib=_OPERATORS,
)

all_reduce = torch.ops.tgi_ranks.all_reduce.default
all_gather = torch.ops.tgi_ranks.all_gather.default
