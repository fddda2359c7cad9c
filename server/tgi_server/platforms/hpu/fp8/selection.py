"""Selects the layers to quantize to FP8, and the method. It needs neither the card nor its software."""

import contextlib
import hashlib
import logging
import shlex
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.config import environment
from tgi_server.config.config import Config
from tgi_server.planner.specs import DeviceSpec, ModelSpec, Quantization
from tgi_server.platforms.hpu.fp8 import statistics
from tgi_server.platforms.hpu.fp8.quant_config import QuantConfig, read_quant_config
from tgi_server.platforms.hpu.fp8.statistics import Statistics, StatisticsError
from tgi_server.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


class Selection(NamedTuple):
    """The linear layers that run in FP8, and where their scales come from."""

    linears: tuple[str, ...] = ()
    quant_config: QuantConfig | None = None  # None means dynamic scales, without Intel Neural Compressor
    statistics: Statistics | None = None
    unchecked: tuple[str, ...] = ()  # what a plan without the card has assumed


def _fp8_flags(config: Config) -> list[str]:
    """Returns the settings that ask for FP8, as a user spells them."""
    flags = {
        "QUANT_CONFIG": config.model.quant_config is not None,
        "--quantize fp8": config.model.quantize == "fp8",
        f"--kv-cache-dtype {config.cache.kv_cache_dtype}": config.cache.kv_cache_dtype not in (None, "int8"),
    }
    return [flag for flag, is_given in flags.items() if is_given]


def refuse(config: Config, cause: str, fix: str) -> None:
    """Refuses the settings that ask for FP8, if there are any."""
    if names := _fp8_flags(config):
        raise ConfigError(
            f"{' and '.join(names)} cannot be honoured: {cause}. "
            f"Remove {'it' if len(names) == 1 else 'them'}, or {fix}."
        )


def cache_key(config: Config) -> list[str]:
    """Returns the FP8 settings that a compiled recipe depends on, including its constant scales."""
    weights: str | None = config.model.quantize
    if config.model.quant_config is not None:
        quant_config = _serving_config(config)
        digest = hashlib.sha256(quant_config.options.encode())
        with contextlib.suppress(StatisticsError, OSError):  # `select` reports these errors
            digest.update(_find_statistics(config, quant_config).read_bytes())
        weights = f"inc_{digest.hexdigest()[:12]}"
    return list(filter(None, [weights, config.cache.kv_cache_dtype and f"kv_{config.cache.kv_cache_dtype}"]))


def allows_scale_patching(config: Config) -> bool:
    return config.model.quant_config is None or _serving_config(config).allows_scale_patching


def select(config: Config, model: ModelSpec, *, on_paper: bool = False) -> Selection:
    """With `on_paper` there is no card, and missing files are noted in `unchecked` instead of refused."""
    unchecked = ("that the card is a Gaudi 2 or 3",) * on_paper
    if config.model.quant_config is None:
        # The LM head is left out, as its errors would go straight into the choice of token.
        names = tuple(
            linear.name for linear in model.quantizable_linears if linear.in_layer and config.model.quantize
        )
        return Selection(names, unchecked=unchecked)

    if config.model.quantize:
        logger.info("--quantize %s has no effect: QUANT_CONFIG chooses the method.", config.model.quantize)
    unchecked += ("that Intel Neural Compressor is installed and accepts QUANT_CONFIG",) * on_paper
    if on_paper and not Path(config.model.quant_config).expanduser().exists():
        absent = (
            f"{config.model.quant_config} and its statistics, which are not here (INC's defaults are assumed)"
        )
        return Selection(chosen_linears(QuantConfig(), model), QuantConfig(), None, (*unchecked, absent))
    quant_config = _serving_config(config)
    selection = Selection(chosen_linears(quant_config, model), quant_config, None, unchecked)
    try:
        return _with_statistics(selection, config, quant_config, model)
    except StatisticsError as error:
        if on_paper:
            return selection._replace(unchecked=(*unchecked, f"the statistics ({error})"))
        raise statistics_error(config, error) from None


def chosen_linears(quant_config: QuantConfig, model: ModelSpec) -> tuple[str, ...]:
    """Returns the names of the layers that pass QUANT_CONFIG's allowlist and blocklist."""
    if quant_config.unknown_keys:
        logger.warning(
            "These keys of QUANT_CONFIG are unknown, and ignored: %s.", ", ".join(quant_config.unknown_keys)
        )
    for pattern in (*quant_config.allowlist.names, *quant_config.blocklist.names):
        if not any(pattern.search(linear.name) for linear in model.linears):
            logger.warning("%r in QUANT_CONFIG has no effect: it names no linear layer.", pattern.pattern)
    names = tuple(linear.name for linear in model.quantizable_linears if quant_config.selects(linear.name))
    if not names:
        raise ConfigError(
            "QUANT_CONFIG's allowlist and blocklist leave no layer to quantize: "
            f'allow the type "Linear", or names such as {model.linears[0].name}.'
        )
    return names


def statistics_error(config: Config, error: StatisticsError) -> ConfigError:
    """Returns the error for unusable calibration statistics, with the command that measures new ones."""
    return ConfigError(
        f"QUANT_CONFIG cannot be honoured: {error}. Give --quantize fp8 in its place, which needs no "
        f"statistics, or measure, with a file of typical prompts: {_measure_command(config)}"
    )


def with_fp8(spec: DeviceSpec, config: Config, selection: Selection) -> DeviceSpec:
    if not _fp8_flags(config):
        return spec
    method = "with scales for each channel and each token"
    if selection.quant_config is not None:
        method = f"by Intel Neural Compressor's {selection.quant_config.scale_method.lower()}"
        method += f", from {selection.statistics.path}" if selection.statistics else ""
    quantization = Quantization(
        linears=frozenset(selection.linears),
        method=method,
        unchecked=selection.unchecked,
    )
    # Intel Neural Compressor's layers do not suit the fused operator for experts.
    routes = spec.routes_experts and selection.quant_config is None
    return replace(spec, quantization=quantization, routes_experts=routes)


def _serving_config(config: Config) -> QuantConfig:
    assert config.model.quant_config is not None
    quant_config = read_quant_config(config.model.quant_config)
    if quant_config.measures:
        raise ConfigError(
            f"QUANT_CONFIG={config.model.quant_config} has the mode MEASURE, and a server cannot measure: "
            "its warmup and padding would count. Serve with the mode QUANTIZE, after measuring with a "
            f"file of typical prompts: {_measure_command(config)}"
        )
    return quant_config


def _find_statistics(config: Config, quant_config: QuantConfig) -> Path:
    shards = config.parallel.num_shard or 1
    rank = int(environment.variables().get("RANK", 0)) if shards > 1 else 0  # set by rank_binding.py
    return statistics.find(quant_config.stats_path, rank % shards, shards)


def _with_statistics(
    selection: Selection, config: Config, quant_config: QuantConfig, model: ModelSpec
) -> Selection:
    if not quant_config.needs_statistics:
        return selection
    found, names = statistics.read(_find_statistics(config, quant_config)), list(selection.linears)
    if quant_config.skips_unmeasured:
        names = [name for name in names if name in found.input_peaks] or names
    statistics.check_covers(found, names, [linear.name for linear in model.linears])
    return selection._replace(linears=tuple(names), statistics=found)


def _measure_command(config: Config) -> str:
    words = ["text-generation-server", "measure", "--model-id", config.model.model_id]
    words += ["--revision", config.model.revision] if config.model.revision else []
    words += ["--trust-remote-code"] * config.model.trust_remote_code
    variable = f"QUANT_CONFIG={shlex.quote(config.model.quant_config or '')}"
    return f"{variable} {shlex.join(words)} --prompts prompts.txt"
