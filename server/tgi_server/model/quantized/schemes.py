"""Parses a model's quantization settings, so that an unsupported format is refused before it downloads."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from tgi_server.model.quantized import layouts
from tgi_server.model.quantized.layouts import LayerTensors

_PACKED_BITS = (2, 4, 8)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# Settings that are read below, or that only describe the calibration, the quantized layers, another runtime's
# kernel, or its quantization of activations. Any other setting must be unset.
_KNOWN_SETTINGS = frozenset(
    """
    quant_method bits group_size format checkpoint_format pack_dtype version zero_point weight_block_size
    config_groups sparsity_config backend w_bit q_group_size

    act_group_aware amp autoround_version batch_size cache_block_outputs damp_auto_increment damp_percent
    dataset desc_act enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input fmt
    global_compression_ratio gradient_accumulate_steps hyb_act iters low_gpu_mem_usage lr max_input_length
    meta minmax_lr model_file_base_name model_name_or_path model_seqlen mse nsamples pad_token_id provider
    quantization_status scale_dtype scale_fmt seqlen static_groups sym tokenizer true_sequential

    block_name_to_quantize ignore ignored_layers lm_head module_name_preceding_first_block
    modules_in_block_to_quantize modules_to_convert modules_to_not_convert quant_block_list
    to_quant_block_names data_type weight_per_tensor

    dequantize disable_exllama do_fuse exllama_config fuse_max_seq_len modules_to_fuse run_compressed
    use_cuda_fp16 use_exllama use_optimized_inference

    act_per_tensor activation_scale_ub activation_scheme kv_cache_scheme
    """.split()  # noqa: SIM905
)


class QuantizationScheme(NamedTuple):
    """A checkpoint's `quant_method`, and the function that dequantizes one of its layers."""

    method: str
    dequantize: Callable[[LayerTensors], Tensor]


def read_scheme(settings: Mapping[str, Any]) -> QuantizationScheme:
    """Parses a `quantization_config`. Raises a ValueError that names any unsupported setting."""
    method = _choice(settings, "quant_method", tuple(_PARSERS))
    dequantize = _PARSERS[method](settings)
    for key in filter(settings.get, sorted(settings.keys() - _KNOWN_SETTINGS)):
        raise ValueError(f"it has {key:.60}, which is not supported")
    return QuantizationScheme(method, dequantize)


def _choice(settings: Mapping[str, Any], key: str, known: tuple[Any, ...], default: Any = None) -> Any:
    """Returns a setting's value, which must be one of `known`."""
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        raise ValueError(f"its {key} is {value!r:.60}, and not {' or '.join(map(str, known))}")
    return value


def _gptq(settings: Mapping[str, Any]) -> Callable[[LayerTensors], Tensor]:
    bits, group_size = _choice(settings, "bits", _PACKED_BITS), int(settings.get("group_size", -1))
    layout = _choice(settings, "checkpoint_format", ("gptq", "gptq_v2"), settings.get("format") or "gptq")
    _choice(settings, "pack_dtype", ("int32",), "int32")
    _choice(settings, "data_type", ("int",), "int")
    return lambda tensors: layouts.gptq(tensors, bits, group_size, zeros_minus_one=layout == "gptq")


def _awq(settings: Mapping[str, Any]) -> Callable[[LayerTensors], Tensor]:
    _choice(settings, "bits", (4,), settings.get("w_bit") or 4)
    _choice(settings, "version", ("gemm",), settings.get("format") or "gemm")
    _choice(settings, "zero_point", (True,), True)
    if "llm" in str(settings.get("backend")).lower():
        raise ValueError("its backend is llm-awq, and not autoawq")
    group_size = int(settings.get("group_size", settings.get("q_group_size", 128)))
    return lambda tensors: layouts.awq(tensors, group_size)


def _fp8(settings: Mapping[str, Any]) -> Callable[[LayerTensors], Tensor]:
    return lambda tensors: layouts.unpacked(tensors, settings.get("weight_block_size"))


def _compressed_tensors(settings: Mapping[str, Any]) -> Callable[[LayerTensors], Tensor]:
    _choice(settings, "format", _COMPRESSED_FORMATS)
    _choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    kinds = set()
    for group in (settings.get("config_groups") or {}).values():
        if weights := group.get("weights"):
            _choice(group, "format", _COMPRESSED_FORMATS, _COMPRESSED_FORMATS[0])
            _choice(weights, "strategy", ("tensor", "channel", "group", "block"), "tensor")
            bits = _choice(weights, "num_bits", _PACKED_BITS if weights.get("type") != "float" else (8,), 8)
            kinds.add((bits, tuple(map(int, re.findall(r"\d+", str(weights.get("block_structure")))))))
    if len(kinds) != 1:
        raise ValueError("its config_groups must all have the same num_bits and block_structure")
    [(bits, block)] = kinds
    return lambda tensors: (
        layouts.pack_quantized(tensors, bits)
        if "weight_packed" in tensors
        else layouts.unpacked(tensors, block)
    )


_PARSERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
}
