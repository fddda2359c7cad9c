"""What a config.json says of its quantization. All that cannot be read is refused before the weights come."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tgi_server.quantized import layouts
from tgi_server.quantized.layouts import Parts

_PACKED_BITS = (2, 4, 8)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Scheme(NamedTuple):
    method: str
    dequantize: Callable[[Parts], Tensor]


def read_scheme(settings: Mapping[str, Any]) -> Scheme:
    """A ValueError names the setting that is at fault."""
    method = _choice(settings, "quant_method", tuple(_READERS))
    return Scheme(method, _READERS[method](settings))


def _choice(settings: Mapping[str, Any], key: str, known: tuple[Any, ...], default: Any = None) -> Any:
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        raise ValueError(f"its {key} is {value!r:.60}, and not {' or '.join(map(str, known))}")
    return value


def _refuse(settings: Mapping[str, Any], *keys: str) -> None:
    for key in filter(settings.get, keys):
        raise ValueError(f"it has {key}, which is not supported")


def _gptq(settings: Mapping[str, Any]) -> Callable[[Parts], Tensor]:
    bits, group_size = _choice(settings, "bits", _PACKED_BITS), int(settings.get("group_size", -1))
    layout = _choice(settings, "checkpoint_format", ("gptq", "gptq_v2"), settings.get("format") or "gptq")
    _choice(settings, "pack_dtype", ("int32",), "int32")
    _refuse(settings, "is_marlin_format", "dynamic", "adapter", "rotation")
    return lambda parts: layouts.gptq(parts, bits, group_size, zeros_less_one=layout == "gptq")


def _awq(settings: Mapping[str, Any]) -> Callable[[Parts], Tensor]:
    _choice(settings, "bits", (4,), 4)
    _choice(settings, "version", ("gemm",), settings.get("format") or "gemm")
    _choice(settings, "zero_point", (True,), True)
    if "llm" in str(settings.get("backend")).lower():
        raise ValueError("its backend is llm-awq, and not autoawq")
    group_size = int(settings.get("group_size", 128))
    return lambda parts: layouts.awq(parts, group_size)


def _fp8(settings: Mapping[str, Any]) -> Callable[[Parts], Tensor]:
    return lambda parts: layouts.plain_codes(parts, settings.get("weight_block_size"))


def _compressed_tensors(settings: Mapping[str, Any]) -> Callable[[Parts], Tensor]:
    _choice(settings, "format", _COMPRESSED_FORMATS)
    _refuse(settings, "transform_config")
    _choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    kinds = set()
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _choice(weights, "strategy", ("tensor", "channel", "group", "block"), "tensor")
            bits = _choice(weights, "num_bits", _PACKED_BITS if weights.get("type") != "float" else (8,), 8)
            kinds.add((bits, tuple(map(int, re.findall(r"\d+", str(weights.get("block_structure")))))))
    if len(kinds) != 1:
        raise ValueError("its config_groups must all have the same num_bits and block_structure")
    [(bits, block)] = kinds
    return lambda parts: (
        layouts.packed_integers(parts, bits)
        if "weight_packed" in parts
        else layouts.plain_codes(parts, block)
    )


_READERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
}
