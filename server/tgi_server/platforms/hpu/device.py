"""The Gaudi implementation of the device interface. Import it only after `bridge.load` has found a card."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from habana_frameworks.torch import core, hpu
from habana_frameworks.torch.hpu.metrics import metric_global
from torch import Tensor, nn
from torch.profiler import ProfilerActivity

from tgi_patches.patch import FusedOperators
from tgi_server.config.config import Config
from tgi_server.layers.attention.backend import AttentionBackend
from tgi_server.layers.attention.dense import DenseAttention, matmul_attention
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.layers.collectives import Collectives
from tgi_server.layers.quantization.method import Calibrator, LinearMethod
from tgi_server.planner.buckets import BucketKind
from tgi_server.planner.limits import Limits
from tgi_server.planner.specs import ModelSpec, WeightFormat
from tgi_server.platforms import dynamo
from tgi_server.platforms.hpu import bridge, fused
from tgi_server.platforms.hpu.fp8 import setup as fp8
from tgi_server.platforms.hpu.linear_methods import Fp8Method, choose_method
from tgi_server.platforms.hpu.spec import hpu_spec, recomputes_attention, uses_fused_attention
from tgi_server.platforms.interface import Device, Function
from tgi_server.protocol.errors import StartupError
from tgi_server.utils.memory import format_bytes

logger = logging.getLogger(__name__)


class _Hccl(Collectives):
    """Collectives over HCCL, Gaudi's communication library."""

    def _prepare(self) -> None:
        core.mark_step()  # without it, lazy collectives can give wrong results


@dataclass
class _Captures:
    """What all the graphs on a card share, a draft model's too."""

    count: int = 0
    are_skipped: bool = False


class HpuDevice(Device):
    """A Gaudi card, which runs steps as HPU graphs in lazy mode, through torch.compile, or eagerly."""

    # Each process uses one card, so the torch device has no index.
    torch_device = torch.device("hpu")
    steps_in_flight = 2
    collectives = _Hccl("hccl")
    compiles_each_bucket = True
    encoder_attention = "eager"

    def __init__(self, config: Config, model: ModelSpec) -> None:
        self._config, self._model = config, model
        self._captures = _Captures()
        self.card_name, free = _acquire_card()
        self.spec = hpu_spec(config, model, min(config.platform.device_memory or free, free), self.card_name)
        self.spec, self.linear_method = fp8.set_up(config, model, self.spec, self.card_name)
        self._is_lazy = self.spec.execution == "graphs"

    def compilations(self) -> int:
        """Counts recipe compilations, torch.compile traces and graph captures, which all stall a step."""
        return _metric_total("graph_compilation") + dynamo.compilations() + self._captures.count

    def hardware(self) -> str:
        return f"{self.card_name}, one of {hpu.device_count()} visible"

    def cpu_fallbacks(self) -> int:
        return _metric_total("cpu_fallback")

    def peak_memory(self) -> int:
        hpu.synchronize()
        return hpu.max_memory_allocated()

    def synchronize(self) -> None:
        hpu.synchronize()

    def profiler_activities(self) -> list[ProfilerActivity]:
        return [ProfilerActivity.CPU, ProfilerActivity.HPU]

    def set_up_draft(self, config: Config, model: ModelSpec) -> None:
        self._model = model

    def make_attention(self, limits: Limits) -> AttentionBackend:
        attention: DenseAttention = matmul_attention
        if uses_fused_attention(self._config):
            attention = partial(fused.attention, recomputes_attention(self._config))
        codec = fp8.cache_codec(self.spec, self.card_name)
        return FlatAttention(limits, self.spec, attention, codec)

    def make_linear_method(self, weight_format: WeightFormat) -> LinearMethod:
        method = choose_method(self._config, self._model, self.spec, self.card_name, weight_format)
        if isinstance(method, Fp8Method):
            fp8.enter_inference_mode()
        return method

    def make_calibrator(self, quant_config: str, model: ModelSpec) -> Calibrator:
        return fp8.make_calibrator(quant_config, model, self.spec, self.card_name)

    def fused_operators(self) -> FusedOperators | None:
        return None if self._config.platform.disable_custom_kernels else fused.OPERATORS

    def accelerate_layer(self, run_layer: Function) -> Function:
        # Ending the lazy graph after each layer lets identical layers share one recipe.
        return _then_mark_step(run_layer) if self._is_lazy else self.compile(run_layer)

    def compile(self, region: Function) -> Function:
        if self.spec.execution != "compile":
            return region
        dynamo.configure()
        # A size is traced as a symbol once it has changed, so one trace serves many buckets. The option
        # still gives each its own static recipe: dynamic ones are slower, and leave FusedSDPA out.
        # `fullgraph` is off, because the bridge may harmlessly break a graph at one of its own operators.
        options: dict[str, Any] = {"force_static_compile": True}
        return cast(Function, torch.compile(region, backend="hpu_backend", options=options))

    def capture(self, region: Function, kind: BucketKind) -> Function:
        if not self._is_lazy:
            return region
        if kind not in self.spec.graph_kinds:
            return _between_mark_steps(region)

        def counted(*arguments: Any) -> Any:
            self._captures.count += 1  # only a capture gets here, because a replay runs no Python
            return region(*arguments)

        # Without the tensor cache, a graph's intermediates are freed between replays.
        graph = hpu.wrap_in_hpu_graph(_Region(counted), disable_tensor_cache=True)
        uncaptured = _between_mark_steps(region)
        return cast(
            Function, lambda *arguments: (uncaptured if self._captures.are_skipped else graph)(*arguments)
        )

    @contextlib.contextmanager
    def without_capture(self) -> Iterator[None]:
        self._captures.are_skipped = True
        try:
            yield
        finally:
            self._captures.are_skipped = False

    def keep(self, output: Tensor) -> Tensor:
        # Every replay of a graph returns the same tensors, and the next step starts before this one is read.
        return _lazy_clone(output) if self._is_lazy else output


class _Region(nn.Module):
    """Wraps a function in a module, which `wrap_in_hpu_graph` requires."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self._function = function

    def forward(self, *arguments: Any) -> Any:
        return self._function(*arguments)


def _then_mark_step(function: Function) -> Function:
    def marked(*arguments: Any) -> Any:
        result = function(*arguments)
        core.mark_step()
        return result

    return cast(Function, marked)


def _between_mark_steps(function: Function) -> Function:
    """Surrounds a function with `mark_step`, so that its recipe includes no earlier operations.

    In lazy mode, a recipe holds everything that was recorded since the last `mark_step`.
    """
    then_mark = _then_mark_step(function)

    def marked(*arguments: Any) -> Any:
        core.mark_step()
        return then_mark(*arguments)

    return cast(Function, marked)


_lazy_clone = _between_mark_steps(Tensor.clone)


def _metric_total(metric: str) -> int:
    return int(dict(metric_global(metric).stats())["TotalNumber"])


def _acquire_card() -> tuple[str, int]:
    """Acquires the card, and returns its name and its free bytes."""
    try:
        hpu.init()
        name, (free, _) = hpu.get_device_name(), hpu.mem_get_info()
    except Exception as error:
        raise StartupError(
            f"The Gaudi card cannot be opened ({error}): check with hl-smi that no other process holds it, "
            f"and that the driver matches Gaudi software {bridge.software_version()}. "
            "To use another card, give --device-ids."
        ) from None
    logger.info(
        "Found a %s with %s free, on Gaudi software %s.", name, format_bytes(free), bridge.software_version()
    )
    return name, free
