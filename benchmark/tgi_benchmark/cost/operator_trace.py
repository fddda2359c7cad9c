"""Counts a bucket's work in the operator trace of the real step, at full size, on tensors without data."""

from collections.abc import Callable
from typing import Any, cast

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tgi_server.config.parallel import RankInfo
from tgi_server.engine.step import Chunk, Step
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.cache_codecs import CacheCodec
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.weightless import autocast_on_meta
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.cost import Work, cost_model
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import DeviceSpec
from tgi_server.platforms.interface import Function, PlanningDevice
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.worker import Worker

_PRODUCTS = {"mm", "addmm", "bmm"}
# Each of these reads as much as it writes.
_COPIES = {"cat", "clone", "constant_pad_nd", "embedding", "gather", "index_select"}
_COLLECTIVES = {"all_reduce": 2, "all_gather": 1}  # a ring sends this many n-ths of the result on each link


class _Counter(TorchDispatchMode):
    """Adds up the work of the operators that it sees. Elementwise operators and reductions count as fused."""

    def __init__(self, tensor_size: int) -> None:
        super().__init__()
        self.work = Work()
        self.is_in_region = False
        self._tensor_size = tensor_size

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operator.overloadpacket.__name__.rstrip("_"), kwargs or {}
        if name == "scaled_dot_product_attention":
            return self._fused_attention(*args, **kwargs)
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        if name in _PRODUCTS:
            self.work += Work(2 * result.numel() * args[-1].shape[-2], _bytes(args, result))
        elif name == "fp8_gemm_v2":
            self.work += Work(bytes=_bytes(args, result), fp8_flops=2 * result.numel() * args[0].shape[-1])
        elif name in _COPIES or name == "index_copy":
            self.work += Work(bytes=2 * _bytes(result if name in _COPIES else args[-1]))
        elif name in _COLLECTIVES:  # it is a launch, and what follows it in its region is another
            self.work += Work(launches=2, sent_bytes=_COLLECTIVES[name] * _bytes(result) / self._tensor_size)
        if not (self.is_in_region or operator.is_view):
            self.work += Work(launches=1)
        return result

    def _fused_attention(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None, *_: Any, **__: Any
    ) -> Tensor:
        flops = 4 * query.numel() * key.shape[2] // (2 if mask is None else 1)
        self.work += Work(flops, _bytes(query, key, value, mask, query))
        return query.new_empty(query.shape)


def _bytes(*values: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(values) if isinstance(leaf, Tensor))


class _CountingDevice(PlanningDevice):
    """Counts one launch for each region that a card would compile, and traces layers that are alike once."""

    def __init__(self, spec: DeviceSpec, counter: _Counter, codec: CacheCodec) -> None:
        super().__init__(spec)
        self._codec = codec
        self.layer_work: dict[Any, Work] = {}  # in the current step
        self._counter = counter

    def make_attention(self, limits: Limits) -> AttentionBackend:
        return FlatAttention(limits, self.spec, codec=self._codec)

    def compile(self, region: Function) -> Function:
        def launch(*arguments: Any) -> Any:
            counter = self._counter
            was_in_region, counter.is_in_region = counter.is_in_region, True
            counter.work += Work(launches=not was_in_region)
            try:
                return region(*arguments)
            finally:
                counter.is_in_region = was_in_region

        return cast(Function, launch)

    def accelerate_layer(self, run_layer: Function) -> Function:
        launch: Callable[..., Tensor] = self.compile(run_layer)

        def run(layer: torch.nn.Module, hidden: Tensor, call: Any, attention: Any, recurrence: Any) -> Tensor:
            key = id(attention[-1]), *(each.shape for each in layer.parameters())  # its group, and its sizes
            before = self._counter.work
            if key not in self.layer_work:
                self._counter.work = Work()
                launch(layer, hidden, call, attention, recurrence)
                self.layer_work[key] = self._counter.work
            self._counter.work = before + self.layer_work[key]
            return hidden

        return cast(Function, run)


class StepTracer:
    """Runs the first rank's steps as a card would in compile mode. Its engine must have random weights."""

    def __init__(self, engine_config: EngineConfig, codec: CacheCodec | None = None) -> None:
        """`codec` is the card's own for an FP8 cache, whose operators must then be defined."""
        plan = engine_config.plan
        # Without a card there is no fused operator for experts, so the formula too must run them all.
        spec = replace(plan.device, routes_experts=False)
        self._formula = cost_model(plan.model, spec, plan.limits, plan.parallel.tensor)
        self._counter = _Counter(plan.parallel.tensor)
        self._device = _CountingDevice(spec, self._counter, codec or CacheCodec())
        self._worker = Worker(engine_config._replace(device=self._device), RankInfo(plan.parallel))
        self._worker.load_model()
        self._plan = plan

    def compare(self, bucket: Bucket) -> tuple[Work, Work]:
        """Returns the formula's work and the counted work of a step that samples greedily."""
        rows = next(
            each
            for each in self._plan.buckets.sample
            if bucket.kind == "prefill" or each.tokens >= bucket.tokens
        )
        tables = ((0,),) * len(self._plan.model.cache_groups)
        chunk = Chunk(request_id=0, slot=0, start=0, token_ids=(0,), block_tables=tables, sampling=Sampling())
        self._counter.work = Work()
        self._device.layer_work.clear()
        with autocast_on_meta(), self._counter:
            self._worker.runner.submit(Step(bucket=bucket, chunks=(chunk,), sample_rows=rows.tokens))
        return self._formula.work(bucket) + self._formula.work(rows), self._counter.work
