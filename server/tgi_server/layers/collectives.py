"""The collective and point-to-point communication between the ranks of a replica.

All-reduce and all-gather run inside a step, so a compiler or a graph recorder must see them as operators.
"""

import contextlib
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed
from torch._C import _distributed_c10d as c10d
from torch.distributed import _functional_collectives as functional_collectives

from tgi_server.config.parallel import RankInfo

# A peer may be compiling, or downloading. The supervisor tells a slow one from a dead one.
PEER_TIMEOUT = timedelta(days=7)


class _IdleGroup(distributed.ProcessGroup):
    """A process group whose all-reduce leaves its operands as they are."""

    def allreduce(self, tensors: Any, *_: Any) -> Any:
        done: Any = torch.futures.Future()
        done.set_result(tensors)
        return c10d._create_work_from_future(done)  # type: ignore[attr-defined]


class Collectives:
    """A device's torch.distributed backend. `sum` and `stack` span the ranks of one pipeline stage."""

    def __init__(self, backend: str) -> None:
        self.tensor_rank, self.tensor_size = 0, 1
        self._backend = backend
        self._tensor_group: Any = None
        self._group_name: Any = None  # by which compiled code finds that group, at each call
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
        self._tensor_group = distributed.group.WORLD
        if parallel.tensor > 1 and parallel.pipeline > 1:
            firsts = range(0, parallel.replica_size, parallel.tensor)
            stages = [
                distributed.new_group([*range(at, at + parallel.tensor)], PEER_TIMEOUT) for at in firsts
            ]
            self._tensor_group = stages[rank_info.pipeline_rank]
        self._group_name = self._tensor_group.group_name

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Skips all-reduce and all-gather, so that one rank can run a step alone in order to compile it."""
        self._is_disabled = True
        # The compiled graph must be the one that serves, so its all-reduce stays, and finds another group.
        # torch's registry does not keep a group alive, so this variable must.
        idle = _IdleGroup(0, 1)  # type: ignore[call-arg]
        self._register(idle)
        try:
            yield
        finally:
            self._register(self._tensor_group)
            self._is_disabled = False

    def sum(self, values: Tensor) -> Tensor:
        """Returns the sum of all ranks' values. It may overwrite `values`."""
        values = values.contiguous()
        if torch.compiler.is_compiling():
            # Gaudi's bridge and Inductor both turn this form into an all-reduce in place.
            total = torch.ops._c10d_functional.all_reduce(values, "sum", self._group_name)
            return values.copy_(functional_collectives.wait_tensor(total))
        self._prepare()
        if not self._is_disabled:
            distributed.all_reduce(values, group=self._tensor_group)
        return values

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

    def _register(self, group: Any) -> None:
        if self._group_name is not None:  # a replica of one rank joins no group
            c10d._unregister_process_group(self._group_name)
            c10d._register_process_group(self._group_name, group)


class OrderedCollectives(Collectives):
    """Sums in rank order. A ring's order depends on an element's index, and so on a request's neighbours."""

    def sum(self, values: Tensor) -> Tensor:
        return torch.ops.tgi_ranks.all_reduce.default(values)


# Until a rank joins, it can run only on tensors without data, for which our own operators need no peer.
_joined: Collectives = OrderedCollectives("gloo")


def all_reduce(values: Tensor) -> Tensor:
    """Returns the sum over the tensor-parallel ranks. It may overwrite `values`."""
    return _joined.sum(values)


def _sum_in_order(values: Tensor) -> Tensor:
    first, *others = _joined.stack(values)
    return sum(others, first)


def _gather_columns(values: Tensor, tensor_size: int) -> Tensor:
    return torch.cat(_joined.stack(values).unbind(), -1)


def local_columns(gathered: Tensor) -> Tensor:
    """Returns this rank's part of a tensor that is laid out like the result of `all_gather`."""
    return gathered.chunk(_joined.tensor_size, -1)[_joined.tensor_rank].contiguous()


_OPERATORS = torch.library.Library("tgi_ranks", "DEF")
_OPERATORS.define("all_reduce(Tensor values) -> Tensor")
_OPERATORS.define("all_gather(Tensor values, int tensor_size) -> Tensor")
_OPERATORS.impl("all_reduce", _sum_in_order, "CompositeExplicitAutograd")
_OPERATORS.impl("all_gather", _gather_columns, "CompositeExplicitAutograd")
torch.library.register_fake(
    "tgi_ranks::all_reduce", lambda values: values.new_empty(values.shape), lib=_OPERATORS
)
torch.library.register_fake(
    "tgi_ranks::all_gather",
    lambda values, tensor_size: values.new_empty((*values.shape[:-1], tensor_size * values.shape[-1])),
    lib=_OPERATORS,
)

all_gather = torch.ops.tgi_ranks.all_gather.default
