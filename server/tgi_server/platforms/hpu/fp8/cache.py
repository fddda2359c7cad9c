"""A KV cache in FP8."""

import torch
from torch import Tensor

from tgi_server.layers.attention.cache_codecs import SaturatingCodec


class Fp8Codec(SaturatingCodec):
    """Values are stored unscaled: a scale fitted to some tokens would make others depend on them."""

    def __init__(self, dtype: torch.dtype, largest: float) -> None:
        self._dtype = dtype
        self._largest = largest

    def stored_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return self._dtype

    def encode(self, tensor: Tensor) -> Tensor:
        bounded = tensor.clamp(-self._largest, self._largest)
        return torch.ops.hpu.cast_to_fp8_v2(bounded, None, False, False, self._dtype)[0]

    def decode(self, stored: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.ops.hpu.cast_from_fp8(stored, None, dtype)
