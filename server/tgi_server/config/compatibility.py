"""The feature-compatibility matrix: the features, and the combinations of them that are refused.

It is checked each time more is known about a launch: when the settings are read, when the device is chosen,
and when the model has been inspected, which is before its weights download. docs/compatibility.md and the
pairwise test are generated from it, so deleting a conflict here puts that pair under test.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from tgi_server.config.config import Config, flag_name
from tgi_server.protocol.errors import ConfigError


class ModelTraits(Protocol):
    """The part of a `ModelSpec` that the matrix reads."""

    @property
    def uses_fallback(self) -> bool: ...
    @property
    def runner_reason(self) -> str: ...
    @property
    def vision(self) -> object: ...
    @property
    def states(self) -> object: ...


class Launch(NamedTuple):
    """What is known about a launch so far. The device and the model are None until they are known."""

    config: Config
    device: str | None = None
    model: ModelTraits | None = None


class Feature(NamedTuple):
    """Something that a launch may use, and how to tell whether it does."""

    name: str
    flags: tuple[str, ...]  # any of these turns it on; empty if the model decides
    is_on: Callable[[Launch], object]


class Conflict(NamedTuple):
    """Two features that do not work together. The error asks the user to give up the first one's flag."""

    first: Feature
    second: Feature
    reason: str
    fix: str = "Remove it"
    only_on: Feature | None = None  # the one device on which they conflict

    def applies(self, launch: Launch) -> bool:
        return all(each.is_on(launch) for each in (self.first, self.second, self.only_on) if each)


def _setting(name: str, flags: str, is_on: Callable[[Config], object]) -> Feature:
    return Feature(name, tuple(flags.split(", ")), lambda launch: is_on(launch.config))


def _execution(name: str, mode: str) -> Feature:
    return _setting(name, f"--execution {mode}", lambda config: config.platform.execution == mode)


def _device(name: str, device: str) -> Feature:
    return Feature(
        name,
        (f"--device {device}",),
        lambda launch: (launch.device or launch.config.platform.device) == device,
    )


TENSOR_PARALLEL = _setting(
    "tensor parallelism", "--num-shard", lambda c: c.parallel.sharded or (c.parallel.num_shard or 1) > 1
)
PIPELINE_PARALLEL = _setting(
    "pipeline parallelism", "--pipeline-parallel-size", lambda c: c.parallel.pipeline_parallel_size > 1
)
DATA_PARALLEL = _setting(
    "data parallelism", "--data-parallel-size", lambda c: c.parallel.data_parallel_size > 1
)
DISAGGREGATED_PREFILL = _setting(
    "disaggregated prefill", "--prefill-replicas", lambda c: c.parallel.prefill_replicas
)
RAY = _setting("Ray", "--ray-address", lambda c: c.parallel.ray_address is not None)
DEVICE_IDS = _setting("chosen devices", "--device-ids", lambda c: c.parallel.device_ids)
SPECULATION = _setting("speculative decoding", "--speculate", lambda c: c.scheduler.speculate)
DRAFT_MODEL = _setting("a draft model", "--draft-model", lambda c: c.scheduler.draft_model)
QUANTIZED_DRAFT = _setting("a quantized draft", "--draft-quantize", lambda c: c.scheduler.draft_quantize)
LORA = _setting(
    "LoRA adapters",
    "--lora-adapters, --adapter-dir, --enable-lora",
    lambda c: c.lora.lora_adapters or c.lora.adapter_dir or c.lora.enable_lora,
)
FINE_TUNING = _setting("fine-tuning", "--fine-tuning", lambda c: c.training.fine_tuning)
SHARED_PASSES = _setting(
    "shared training passes",
    "--training-shares-passes",
    lambda c: c.training.fine_tuning and c.training.training_shares_passes,
)
PREFIX_CACHING = _setting("prefix caching", "--prefix-caching", lambda c: c.cache.prefix_caching)
HOST_TIER = _setting("the host tier", "--kv-offload-size", lambda c: c.cache.kv_offload_size)
MANUAL_BUCKETS = _setting(
    "manual buckets",
    "--prefill-buckets, --decode-buckets, --minimal-buckets",
    lambda c: c.buckets.prefill_buckets or c.buckets.decode_buckets or c.buckets.minimal_buckets,
)
FLOAT16 = _setting("float16", "--dtype float16", lambda c: c.model.dtype == "float16")
INT8_WEIGHTS = _setting("INT8 weights", "--quantize int8", lambda c: c.model.quantize == "int8")
INT4_WEIGHTS = _setting("INT4 weights", "--quantize int4", lambda c: c.model.quantize == "int4")
# Until the device is chosen, the flag may only say how the checkpoint is stored, which any device accepts.
FP8_WEIGHTS = Feature(
    "FP8 weights", ("--quantize fp8",), lambda launch: launch.device and launch.config.model.quantize == "fp8"
)
QUANT_CONFIG = _setting("calibrated FP8", "QUANT_CONFIG", lambda c: c.model.quant_config is not None)
INT8_KV_CACHE = _setting("INT8 KV cache", "--kv-cache-dtype int8", lambda c: c.cache.kv_cache_dtype == "int8")
FP8_KV_CACHE = _setting(
    "FP8 KV cache",
    "--kv-cache-dtype fp8_e4m3fn, --kv-cache-dtype fp8_e5m2",
    lambda c: c.cache.kv_cache_dtype not in (None, "int8"),
)
IMAGES = Feature("a vision model", (), lambda launch: launch.model and launch.model.vision)
FALLBACK_RUNNER = Feature(
    "the fallback runner", (), lambda launch: launch.model and launch.model.uses_fallback
)
RECURRENT_LAYERS = Feature("recurrent layers", (), lambda launch: launch.model and launch.model.states)
EAGER = _execution("eager execution", "eager")
COMPILE = _execution("compiled execution", "compile")
GRAPHS = _execution("graph replay", "graphs")
GAUDI = _device("Gaudi", "hpu")
CPU = _device("the CPU", "cpu")
CUDA = _device("CUDA", "cuda")
XLA = _device("XLA", "xla")

DEVICES = (GAUDI, CPU, CUDA, XLA)
FEATURES = (
    *(TENSOR_PARALLEL, PIPELINE_PARALLEL, DATA_PARALLEL, DISAGGREGATED_PREFILL, RAY, DEVICE_IDS),
    *(SPECULATION, DRAFT_MODEL, QUANTIZED_DRAFT),
    *(LORA, FINE_TUNING, SHARED_PASSES, PREFIX_CACHING, HOST_TIER, MANUAL_BUCKETS),
    *(FLOAT16, INT8_WEIGHTS, INT4_WEIGHTS, FP8_WEIGHTS, QUANT_CONFIG, INT8_KV_CACHE, FP8_KV_CACHE),
    *(IMAGES, FALLBACK_RUNNER, RECURRENT_LAYERS, EAGER, COMPILE, GRAPHS, *DEVICES),
)

_WHOLE_MODEL = "that runner calls the whole stock model"
_USE_FP8_FLAG = "Give --quantize fp8 in its place"

CONFLICTS = (
    Conflict(DEVICE_IDS, RAY, "Ray chooses the devices"),
    Conflict(HOST_TIER, DISAGGREGATED_PREFILL, "an engine has one KV connector"),
    # Fine-tuning.
    Conflict(FINE_TUNING, PIPELINE_PARALLEL, "no gradients are sent back from one stage to the one before"),
    Conflict(SHARED_PASSES, IMAGES, "a prompt that joins a training pass would lose its images"),
    Conflict(QUANT_CONFIG, FINE_TUNING, "Intel Neural Compressor's layers pass no gradient", _USE_FP8_FLAG),
    # Draft models.
    Conflict(DRAFT_MODEL, PIPELINE_PARALLEL, "each draft token would wait for all the steps in the pipeline"),
    Conflict(DRAFT_MODEL, DISAGGREGATED_PREFILL, "the KV connector transfers nothing that a draft reads"),
    Conflict(SHARED_PASSES, DRAFT_MODEL, "a training pass keeps no hidden states for a draft head"),
    *(
        Conflict(
            QUANTIZED_DRAFT,
            device,
            "only the CPU rounds weights to integers as they load",
            "Remove it, or name a quantized checkpoint as the draft",
        )
        for device in (GAUDI, CUDA, XLA)
    ),
    # Quantization.
    *(
        Conflict(integers, QUANT_CONFIG, "a layer's weights are either integers or in FP8")
        for integers in (INT8_WEIGHTS, INT4_WEIGHTS)
    ),
    *(
        Conflict(
            integers,
            device,
            "only the CPU rounds weights to integers as they load",
            "Give --device cpu, a quantized checkpoint, or --quantize fp8 on Gaudi",
        )
        for integers in (INT8_WEIGHTS, INT4_WEIGHTS)
        for device in (GAUDI, CUDA, XLA)
    ),
    *(
        Conflict(
            fp8,
            device,
            "FP8 needs a Gaudi 2 or 3",
            "Remove it, or use such a card (`plan` needs only --device-memory 96GiB)",
        )
        for fp8 in (FP8_WEIGHTS, QUANT_CONFIG)
        for device in (CPU, CUDA, XLA)
    ),
    *(
        Conflict(
            fp8, FLOAT16, "the FP8 operators give no float16", "Remove it, or give --dtype bfloat16", GAUDI
        )
        for fp8 in (FP8_WEIGHTS, QUANT_CONFIG, FP8_KV_CACHE)
    ),
    # The CPU's graphs.
    Conflict(GRAPHS, FALLBACK_RUNNER, "a graph needs the CPU's paged attention kernel", only_on=CPU),
    # The fallback runner.
    Conflict(TENSOR_PARALLEL, FALLBACK_RUNNER, f"{_WHOLE_MODEL}, whose attention is not split by heads"),
    Conflict(PIPELINE_PARALLEL, FALLBACK_RUNNER, f"{_WHOLE_MODEL}, which cannot be cut into stages"),
    Conflict(COMPILE, FALLBACK_RUNNER, f"{_WHOLE_MODEL}, and only single layers are compiled"),
    Conflict(FINE_TUNING, FALLBACK_RUNNER, f"{_WHOLE_MODEL}, and training runs one layer at a time"),
    Conflict(SPECULATION, FALLBACK_RUNNER, "that runner decodes one token for each request in a step"),
    Conflict(
        MANUAL_BUCKETS, FALLBACK_RUNNER, "that runner has buckets of its own, which are rows of equal length"
    ),
    *(
        Conflict(cache, FALLBACK_RUNNER, "that runner gives the stock attention its cache as it is stored")
        for cache in (INT8_KV_CACHE, FP8_KV_CACHE)
    ),
    Conflict(QUANT_CONFIG, FALLBACK_RUNNER, "`measure` cannot calibrate such a model", _USE_FP8_FLAG),
    Conflict(XLA, FALLBACK_RUNNER, "only the paged runner's step is traced", "Choose another device"),
    # Recurrent layers.
    Conflict(SPECULATION, RECURRENT_LAYERS, "a state cannot be taken back to before a rejected draft token"),
    Conflict(DISAGGREGATED_PREFILL, RECURRENT_LAYERS, "the KV connector transfers blocks, and not states"),
    Conflict(PIPELINE_PARALLEL, RECURRENT_LAYERS, "the states are not divided among stages"),
    Conflict(FINE_TUNING, RECURRENT_LAYERS, "their operators have no backward pass"),
    Conflict(QUANT_CONFIG, RECURRENT_LAYERS, "`measure` cannot calibrate such a model", _USE_FP8_FLAG),
    *(
        Conflict(mode, RECURRENT_LAYERS, "their operators depend on the number of tokens", only_on=CPU)
        for mode in (GRAPHS, COMPILE)
    ),
    # XLA.
    Conflict(TENSOR_PARALLEL, XLA, "a step is one jax.jit program on one device, with no collectives"),
    Conflict(PIPELINE_PARALLEL, XLA, "every rank would take JAX's first device"),
    *(
        Conflict(connector, XLA, "the KV connector cannot reach the cache that JAX holds")
        for connector in (DISAGGREGATED_PREFILL, HOST_TIER)
    ),
    Conflict(DEVICE_IDS, XLA, "the engine always takes JAX's first device"),
    Conflict(FINE_TUNING, XLA, "a training pass runs eagerly, and only JAX holds the current state"),
    Conflict(FP8_KV_CACHE, XLA, "torchax cannot view the cache's bytes as FP8", "Give --kv-cache-dtype int8"),
    *(Conflict(mode, XLA, "every step runs under jax.jit") for mode in (EAGER, GRAPHS)),
)


def check_compatibility(config: Config, device: str | None = None, model: ModelTraits | None = None) -> None:
    """Raises a ConfigError for the first conflict among the features that are known to be on."""
    launch = Launch(config, device, model)
    for conflict in CONFLICTS:
        if conflict.applies(launch):
            raise ConfigError(_explain(conflict, launch))


def _explain(conflict: Conflict, launch: Launch) -> str:
    first, second, reason, fix, only_on = conflict
    if second in DEVICES:
        context = f"on {second.name}"
    else:
        context = f"with {_flag_in_use(second, launch.config) if second.flags else second.name}"
    if only_on is not None:
        context += f" on {only_on.name}"
    message = f"{_flag_in_use(first, launch.config)} cannot be honoured {context}: {reason}. {fix}."
    if second is FALLBACK_RUNNER and launch.model is not None:
        message += f" The model runs on {launch.model.runner_reason}."
    return message


def _flag_in_use(feature: Feature, config: Config) -> str:
    """Returns the one of the feature's flags that the user gave."""
    given = {
        flag
        for name, value in config.non_default_settings().items()
        for flag in (flag_name(name), f"{flag_name(name)} {value}")
    }
    return next((flag for flag in feature.flags if flag in given), feature.flags[0])


def refuse_settings(given: Mapping[str, object], cause: str) -> None:
    """Refuses the first setting that has a true value, for a command that has no use for any of them."""
    for name in filter(given.__getitem__, given):
        raise ConfigError(f"{name} cannot be honoured: {cause}. Remove it.")
