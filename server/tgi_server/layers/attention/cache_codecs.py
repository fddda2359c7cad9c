"""The codecs of 8-bit KV caches, made of ordinary operators."""

import math

import torch
from torch import Tensor

from tgi_server.layers.attention.backend import CacheCodec
from tgi_server.planner.specs import DeviceSpec

_LARGEST_CODE = 127
_STEPS_AN_OCTAVE = 8


class SaturatingCodec(CacheCodec):
    def cast(self, tensor: Tensor, stored_dtype: torch.dtype) -> Tensor:
        # Saturation comes later, since here it would hide an infinity from the check for one.
        return tensor


class Int8Codec(SaturatingCodec):
    """Each head of each token has its own scale, whose logarithm is its last byte."""

    extra_columns = 1

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.int8

    def encode(self, tensor: Tensor) -> Tensor:
        peaks = tensor.abs().amax(-1, keepdim=True).float()
        steps = (peaks.log2() * _STEPS_AN_OCTAVE).ceil().clamp(-_LARGEST_CODE, _LARGEST_CODE)
        codes = (tensor / _scales(steps)).round().clamp(-_LARGEST_CODE, _LARGEST_CODE)
        return torch.cat([codes, steps], -1).to(torch.int8)

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return (stored[..., :-1].float() * _scales(stored[..., -1:].float())).to(dtype)


def _scales(steps: Tensor) -> Tensor:
    return (steps * (math.log(2) / _STEPS_AN_OCTAVE)).exp() / _LARGEST_CODE


class Fp8Codec(SaturatingCodec):
    """Stores unscaled FP8 values as bytes, since few operators take an FP8 tensor."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return torch.uint8

    def encode(self, tensor: Tensor) -> Tensor:
        largest = torch.finfo(self._dtype).max
        return tensor.clamp(-largest, largest).to(self._dtype).view(torch.uint8)

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return stored.view(self._dtype).to(dtype)


def cache_codec(spec: DeviceSpec) -> CacheCodec:
    if spec.cache_dtype == spec.dtype:
        return CacheCodec()
    return Int8Codec() if spec.cache_dtype == "int8" else Fp8Codec(getattr(torch, spec.cache_dtype))
