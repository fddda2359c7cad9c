"""The forms in which flat attention stores keys and values, and decode's two products with them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from tgi_server.planner.specs import DeviceSpec

SCALE_DTYPE = torch.bfloat16
_MIN_ABSMAX = 1e-20  # keeps the reciprocal of a zero vector's scale finite


def absmax_scales(vectors: Tensor, largest: float) -> Tensor:
    """Returns the float32 scale that maps each vector's largest magnitude to `largest`."""
    return vectors.abs().amax(-1, keepdim=True).float().clamp(min=_MIN_ABSMAX) / largest


class Encoded(NamedTuple):
    """Vectors along the last axis, each with a scale if they are quantized."""

    codes: Tensor
    scales: Tensor | None = None  # its last axis has size 1

    def map(self, function: Callable[[Tensor], Tensor]) -> "Encoded":
        """Applies a function that selects or moves whole vectors."""
        return Encoded(function(self.codes), None if self.scales is None else function(self.scales))


class CacheCodec:
    """Converts keys and values to the form in which the cache stores them. The default is a plain cast."""

    has_scales = False

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype

    def cast(self, tensor: Tensor, stored_dtype: torch.dtype) -> Tensor:
        """Does the part of encoding that can overflow, which must come before the check for NaN."""
        return tensor.to(stored_dtype)

    def encode(self, tensor: Tensor) -> Encoded:
        """Does the rest of the encoding, on a tensor that is finite."""
        return Encoded(tensor)

    def decode(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        return stored.codes.to(dtype)

    def encode_query(self, query: Tensor) -> Encoded:
        """Returns the queries in the form that `scores` takes."""
        return Encoded(query)

    def scores(self, queries: Encoded, keys: Encoded, dtype: torch.dtype) -> Tensor:
        """Returns the product of each query with each key, in float32. `dtype` is the activations'."""
        return (queries.codes @ self.decode(keys, dtype).to(queries.codes.dtype).mT).float()

    def weighted_sum(self, weights: Tensor, values: Encoded, dtype: torch.dtype) -> Tensor:
        """Returns the product of float32 weights with the values, in `dtype`."""
        return weights.to(dtype) @ self.decode(values, dtype)


class ScaledCodec(CacheCodec):
    """Stores 8-bit codes. Each head of each token has its own scale, so no other token affects it."""

    has_scales = True

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._largest = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # FP8 values are stored as bytes, since few operators take an FP8 tensor.
        return torch.uint8 if self._dtype.is_floating_point else self._dtype

    def cast(self, tensor: Tensor, stored_dtype: torch.dtype) -> Tensor:
        return tensor

    def encode(self, tensor: Tensor) -> Encoded:
        scales = absmax_scales(tensor, self._largest).to(SCALE_DTYPE)
        return Encoded(self._round((tensor / scales.float()).clamp(-self._largest, self._largest)), scales)

    def decode(self, stored: Encoded, dtype: torch.dtype) -> Tensor:
        assert stored.scales is not None
        return (self._values(stored.codes) * stored.scales).to(dtype)

    def _round(self, values: Tensor) -> Tensor:
        if self._dtype.is_floating_point:
            return values.to(self._dtype).view(torch.uint8)
        return values.round().to(self._dtype)

    def _values(self, codes: Tensor) -> Tensor:
        return (codes.view(self._dtype) if self._dtype.is_floating_point else codes).float()


def cache_codec(spec: DeviceSpec) -> CacheCodec:
    return CacheCodec() if spec.cache_dtype == spec.dtype else ScaledCodec(getattr(torch, spec.cache_dtype))
