"""Words the refusal of a plan that does not fit, with flags that the planner has tried and that would.

This module imports torch.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_server.config.compatibility import check_compatibility
from tgi_server.config.config import Config, flag_name
from tgi_server.config.parallel import ParallelLayout
from tgi_server.model.artifacts.opening import PLANNED_LIMITS, names_artifact
from tgi_server.model.parallel.planning import check_tensor_parallel, rank_specs
from tgi_server.model.parallel.tensor_plan import valid_tp_sizes
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.fitting import fitting_limits
from tgi_server.planner.limits import SHORT_CONTEXT, ceil_div, requested_context
from tgi_server.planner.planner import DoesNotFitError, plan_limits
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.platforms.hpu.fp8 import selection as fp8
from tgi_server.protocol.errors import ConfigError

_CARDS_IN_A_HOST, _MAX_CARDS = 8, 64

Changes = dict[str, Any]  # settings by name


class _Remedy(NamedTuple):
    changes: Changes
    cards: int  # in one replica
    context: int


def with_remedies(
    error: DoesNotFitError, config: Config, model_config: Any, structure: ModelStructure, device: DeviceSpec
) -> DoesNotFitError:
    """Returns the error with the flags that would fit: more cards, a narrower precision, or lower limits."""
    if config.cache.kv_offload_size and device.computes_on_host and config.platform.device_memory is None:
        return DoesNotFitError(f"{error} That is what --kv-offload-size leaves: lower it, or remove it.")
    search = _Search(config, model_config, structure, device)
    remedies = list(search.with_other_hardware(lowers_limits=False))
    remedies += filter(None, [search.attempt({}, lowers_limits=True)])
    remedies = remedies or list(search.with_other_hardware(lowers_limits=True))
    if not remedies:
        return DoesNotFitError(f"{error} No flags make it fit: free some memory, or choose a smaller model.")
    return DoesNotFitError(
        f"{error} It fits with: {'; or '.join(_describe(each, config) for each in remedies)}"
    )


def _describe(remedy: _Remedy, config: Config) -> str:
    changes, notes = remedy.changes, []
    if remedy.cards > ParallelLayout.of(config).replica_size:
        cards = remedy.cards * config.parallel.data_parallel_size
        needs_ray = cards > _CARDS_IN_A_HOST and config.parallel.ray_address is None
        notes.append(f"{cards} cards" + " on several hosts, with --ray-address" * needs_ray)
    if changes.keys() - PLANNED_LIMITS and "max_total_tokens" not in changes:
        notes.append(f"{remedy.context} tokens in a request")
    flags = " ".join(f"{flag_name(name)} {str(value).lower()}" for name, value in changes.items())
    return f"{flags} ({'; '.join(notes)})" if notes else flags


class _Search:
    """Tries changes to a launch's settings on the planner."""

    def __init__(
        self, config: Config, model_config: Any, structure: ModelStructure, device: DeviceSpec
    ) -> None:
        self._config, self._model_config, self._structure, self._device = (
            config,
            model_config,
            structure,
            device,
        )
        self._layout = ParallelLayout.of(config)
        self._is_tensor_parallel_checked = self._layout.tensor > 1

    def with_other_hardware(self, *, lowers_limits: bool) -> Iterator[_Remedy]:
        """Yields the fewest cards that fit in each precision. A narrower one must need fewer cards."""
        fewest = _MAX_CARDS + 1
        for precision in self._precisions():
            attempts = (
                self.attempt(cards | precision, lowers_limits=lowers_limits)
                for cards in self._card_counts(below=fewest)
                if cards or precision
            )
            if remedy := next(filter(None, attempts), None):
                fewest = remedy.cards
                yield remedy

    def attempt(self, changes: Changes, *, lowers_limits: bool) -> _Remedy | None:
        """Returns the remedy that these changes make, or None if they are refused or leave little context."""
        model = self._structure.spec
        try:
            config = self._config.with_settings(**changes)
            check_compatibility(config, self._device.name, model)
            layout, device = ParallelLayout.of(config), self._device_with(changes, config)
            if device.weight_bytes(model) > layout.replica_size * device.available_bytes:
                return None
            ranks: Iterable[ModelSpec] = (spec for spec, _ in groupby(rank_specs(self._structure, layout)))
            if lowers_limits:
                ranks = list(ranks)
                config = config.with_settings(**(limits := fitting_limits(config, ranks, device)))
                # Any other limit discards all of an artifact's own.
                stored = PLANNED_LIMITS if names_artifact(config) else ()
                changes = (
                    changes | {name: value for name in stored if (value := config.settings()[name])} | limits
                )
            context = min(plan_limits(config, each, device).max_total_tokens for each in ranks)
            if layout.tensor > 1 and not self._is_tensor_parallel_checked:
                check_tensor_parallel(self._model_config, config, self._structure, layout)
                self._is_tensor_parallel_checked = True
        except ConfigError:
            return None
        wanted = min(
            requested_context(config, model),
            SHORT_CONTEXT,
            config.scheduler.max_batch_total_tokens or SHORT_CONTEXT,
        )
        return _Remedy(changes, layout.replica_size, context) if lowers_limits or context >= wanted else None

    def _precisions(self) -> Iterator[Changes]:
        yield {}
        device = self._device
        if device.dtype == "float32":
            yield {"dtype": "bfloat16"}
        if device.name == "hpu" and not device.quantization.linears:
            yield ({} if device.dtype == "bfloat16" else {"dtype": "bfloat16"}) | {"quantize": "fp8"}

    def _card_counts(self, below: int) -> Iterator[Changes]:
        """Yields the present cards, then more by tensor parallelism, and then by pipeline parallelism."""
        tensor, pipeline = self._layout.tensor, self._layout.pipeline
        if tensor * pipeline < below:
            yield {}
        if self._device.computes_on_host:  # the ranks would share the same memory
            return
        sharded = {"sharded": True} if self._config.parallel.sharded is False else {}
        for count in valid_tp_sizes(self._structure):
            if tensor < count and count * pipeline < below:
                yield sharded | {"num_shard": count}
        layers = self._structure.spec.layers
        for count in range(pipeline + 1, layers + 1):
            # Another stage is worth trying only if the longest one then has fewer layers.
            if tensor * count < below and ceil_div(layers, count) < ceil_div(layers, count - 1):
                yield {"pipeline_parallel_size": count}

    def _device_with(self, changes: Changes, config: Config) -> DeviceSpec:
        """Returns the device as it would be set up for `config`. A card cannot be opened a second time."""
        device = self._device
        if dtype := changes.get("dtype"):
            # The CPU computes in float32, and without its kernels it keeps the linear layers in that too.
            on_cpu = device.name == "cpu"
            device = replace(
                device,
                dtype=dtype,
                linear_dtype="float32" if on_cpu and config.platform.disable_custom_kernels else dtype,
                activation_dtype="float32" if on_cpu else dtype,
            )
        if "quantize" in changes:
            selection = fp8.select(config, self._structure.spec)
            device = fp8.with_fp8(device, config, selection).with_cache(config.cache.kv_cache_dtype)
        return device
