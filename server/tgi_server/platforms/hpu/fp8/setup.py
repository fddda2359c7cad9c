"""Prepares a card for the FP8 settings, or rejects them, before any weight is loaded."""

import torch
from habana_frameworks.torch import core

from tgi_server.config.config import Config
from tgi_server.layers.attention import cache_codecs
from tgi_server.layers.attention.backend import CacheCodec
from tgi_server.layers.linear import Calibrator, Quantizer
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.platforms.hpu.fp8.inc import IncCalibrator, IncQuantizer
from tgi_server.platforms.hpu.fp8.operators import DynamicQuantizer, Fp8Codec, has_fp8, max_fp8_value
from tgi_server.platforms.hpu.fp8.quant_config import read_quant_config
from tgi_server.platforms.hpu.fp8.selection import chosen_linears, refuse, select, with_fp8
from tgi_server.protocol.errors import ConfigError


def set_up(
    config: Config, model: ModelSpec, spec: DeviceSpec, card_name: str
) -> tuple[DeviceSpec, Quantizer]:
    """Returns the device spec with the FP8 settings applied, and the quantizer for the weights."""
    if not has_fp8(card_name):
        refuse(config, f"this card, a {card_name}, has no FP8", "use a Gaudi 2 or 3")
    selection = select(config, model)
    spec = with_fp8(spec, config, selection)
    if not selection.linears:
        return spec, Quantizer()
    _enter_inference_mode()
    if selection.quant_config is None:
        return spec, DynamicQuantizer(selection.linears, card_name)
    return spec, IncQuantizer(config, selection, spec.dtype)


def make_calibrator(path: str, model: ModelSpec, spec: DeviceSpec, card_name: str) -> Calibrator:
    """Returns the calibrator for the `measure` command. `path` is the QUANT_CONFIG file."""
    if not has_fp8(card_name):
        raise ConfigError(f"This card, a {card_name}, has no FP8: measure on a Gaudi 2 or 3.")
    if spec.dtype == "float16":
        raise ConfigError("FP8 does not work with --dtype float16: give --dtype bfloat16.")
    quant_config = read_quant_config(path)
    _enter_inference_mode()
    return IncCalibrator(quant_config, chosen_linears(quant_config, model), spec.dtype)


def cache_codec(spec: DeviceSpec, card_name: str) -> CacheCodec:
    if not spec.cache_dtype.startswith("float8"):
        return cache_codecs.cache_codec(spec)
    dtype = getattr(torch, spec.cache_dtype)
    return Fp8Codec(dtype, max_fp8_value(card_name, dtype))


def _enter_inference_mode() -> None:
    """Enables the graph compiler's inference mode, which FP8 needs.

    Older releases name the call differently.
    """
    (getattr(core, "hpu_inference_set_env", None) or core.hpu_set_env)()
