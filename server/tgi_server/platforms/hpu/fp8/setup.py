"""Prepares a card for the FP8 settings, or rejects them, before any weight is loaded."""

import torch
from habana_frameworks.torch import core, hpu
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.layers.attention import cache_codecs
from tgi_server.layers.attention.cache_codecs import CacheCodec
from tgi_server.layers.quantization.method import Calibrator, LinearMethod
from tgi_server.planner.specs import DeviceSpec, ModelSpec
from tgi_server.platforms.hpu.fp8.inc import IncCalibrator, IncMethod
from tgi_server.platforms.hpu.fp8.operators import (
    FP8,
    Fp8Codec,
    Fp8Linear,
    has_fp8,
    max_fp8_value,
    quantize_rows,
)
from tgi_server.platforms.hpu.fp8.quant_config import read_quant_config
from tgi_server.platforms.hpu.fp8.selection import chosen_linears, refuse, select, with_fp8
from tgi_server.protocol.errors import ConfigError


class _DynamicMethod(LinearMethod):
    """Quantizes plain weights to FP8 on the card as they load, for `--quantize fp8`."""

    def __init__(self, card_name: str) -> None:
        self._max_value = max_fp8_value(card_name, FP8)

    def quantize(self, name: str, weight: Tensor, bias: Tensor | None) -> Fp8Linear:
        codes, scales = quantize_rows(weight.to("hpu"), self._max_value)
        bias = None if bias is None else bias.to("hpu")
        layer = Fp8Linear(codes, scales.flatten().clone(), bias, weight.dtype, self._max_value)
        # Otherwise lazy mode would defer the cast, and keep every 16-bit weight until the first step.
        core.mark_step()
        hpu.synchronize()
        return layer


def set_up(
    config: Config, model: ModelSpec, spec: DeviceSpec, card_name: str
) -> tuple[DeviceSpec, LinearMethod]:
    """Returns the device spec with the FP8 settings applied, and the method for the weights."""
    if not has_fp8(card_name):
        refuse(config, f"this card, a {card_name}, has no FP8", "use a Gaudi 2 or 3")
    selection = select(config, model)
    spec = with_fp8(spec, config, selection)
    if selection.linears or spec.with_cache(config.cache.kv_cache_dtype).multiplies_fp8_cache:
        enter_inference_mode()
    if not selection.linears:
        return spec, LinearMethod()
    if selection.quant_config is None:
        return spec, _DynamicMethod(card_name)
    return spec, IncMethod(config, selection, spec.dtype)


def make_calibrator(path: str, model: ModelSpec, spec: DeviceSpec, card_name: str) -> Calibrator:
    """Returns the calibrator for the `measure` command. `path` is the QUANT_CONFIG file."""
    if not has_fp8(card_name):
        raise ConfigError(f"This card, a {card_name}, has no FP8: measure on a Gaudi 2 or 3.")
    if spec.dtype == "float16":
        raise ConfigError("FP8 does not work with --dtype float16: give --dtype bfloat16.")
    quant_config = read_quant_config(path)
    enter_inference_mode()
    return IncCalibrator(quant_config, chosen_linears(quant_config, model), spec.dtype)


def cache_codec(spec: DeviceSpec, card_name: str) -> CacheCodec:
    if not spec.cache_dtype.startswith("float8"):
        return cache_codecs.cache_codec(spec)
    dtype = getattr(torch, spec.cache_dtype)
    return Fp8Codec(dtype, max_fp8_value(card_name, dtype), spec.multiplies_fp8_cache)


def enter_inference_mode() -> None:
    """Enables the graph compiler's inference mode, which FP8 needs.

    Older releases name the call differently.
    """
    (getattr(core, "hpu_inference_set_env", None) or core.hpu_set_env)()
