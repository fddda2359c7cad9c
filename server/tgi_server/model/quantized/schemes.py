"""Parses a model's quantization settings, so that an unsupported format is refused before it downloads."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from tgi_server.layers.quantization.weight import QuantizedWeight
from tgi_server.model.quantized import layouts
from tgi_server.model.quantized.layouts import LayerTensors
from tgi_server.planner.specs import MXFP4_GROUP_SIZE, WeightFormat

_IGNORE_KEYS = ("ignore", "ignored_layers", "modules_to_not_convert")
_PACKED_BITS = (2, 4, 8)
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
# Settings that are read below, or that only describe the calibration, the quantized layers, another runtime's
# kernel, or its quantization of activations. Any other setting must be unset.
_KNOWN_SETTINGS = frozenset(
    """
    quant_method method bits group_size format checkpoint_format pack_dtype version zero_point
    weight_block_size config_groups sparsity_config backend w_bit q_group_size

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


# A decoder layer's linear layer may have these other names in a checkpoint, and so in its settings.
_STORED_PREFIXES = ("model.", "language_model.model.", "model.language_model.")
_STORED_BLOCKS = (".mlp.", ".block_sparse_moe.")
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)\d+")

_Parsed = tuple[WeightFormat, Callable[[LayerTensors], QuantizedWeight]]


class QuantizationScheme(NamedTuple):
    """A checkpoint's `quant_method` and format, and the function that reads one of its layers."""

    method: str
    format: WeightFormat
    read: Callable[[LayerTensors], QuantizedWeight]
    targets: re.Pattern[str]  # a layer is quantized if its name matches this, and not `ignored`
    ignored: re.Pattern[str]

    def quantized_layers(self, names: Iterable[str]) -> set[str]:
        """Returns those of the decoder's linear layers that the settings say are quantized."""

        @cache
        def is_quantized(name: str) -> bool:
            spellings = {
                name.replace("model.", prefix, 1).replace(".mlp.", block)
                for prefix in _STORED_PREFIXES
                for block in _STORED_BLOCKS
            }
            return any(map(self.targets.search, spellings)) and not any(map(self.ignored.search, spellings))

        # A layer's first expert stands for them all, as there may be tens of thousands.
        return {name for name in names if is_quantized(_EXPERT_NUMBER.sub("0", name))}


def read_scheme(settings: Mapping[str, Any]) -> QuantizationScheme:
    """Parses a `quantization_config`. Raises a ValueError that names any unsupported setting."""
    method = _choice(settings, "quant_method", tuple(_PARSERS))
    _choice(settings, "method", (method,), method)  # GPTQModel repeats it
    weight_format, read = _PARSERS[method](settings)
    for key in filter(settings.get, sorted(settings.keys() - _KNOWN_SETTINGS)):
        raise ValueError(f"it has {key:.60}, which is not supported")
    ignored = [name for key in _IGNORE_KEYS for name in settings.get(key) or ()]
    return QuantizationScheme(method, weight_format, read, _targets(settings, method), _any_of(ignored))


def _targets(settings: Mapping[str, Any], method: str) -> re.Pattern[str]:
    names = [name for each in settings.get("modules_in_block_to_quantize") or () for name in each]
    names += [name for group in _weight_groups(settings) for name in group.get("targets") or ()]
    return _any_of(["experts"] if method == "mxfp4" else names if names and "Linear" not in names else ["*"])


def _any_of(names: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern for these modules and all inside them. A name may have a `*`, or start with `re:`."""
    patterns = [
        f"^(?:{name[3:]})" if name.startswith("re:") else rf"(?:^|\.){_glob(name.strip('.'))}(?:\.|$)"
        for name in names
    ]
    try:
        return re.compile("|".join(patterns) or "(?!)")
    except re.error as error:
        raise ValueError(f"one of its layer patterns is not a regular expression ({error.msg})") from None


def _glob(name: str) -> str:
    return re.escape(name).replace(r"\*", ".*")


def _choice(settings: Mapping[str, Any], key: str, known: tuple[Any, ...], default: Any = None) -> Any:
    """Returns a setting's value, which must be one of `known`."""
    value = default if settings.get(key) is None else settings[key]
    value = value.lower() if isinstance(value, str) else value
    if value not in known:
        raise ValueError(f"its {key} is {value!r:.60}, and not {' or '.join(map(str, known))}")
    return value


def _integers(bits: int, group_size: int) -> WeightFormat:
    return WeightFormat(element="int8" if bits == 8 else "int4", group_size=max(group_size, 0))


def _gptq(settings: Mapping[str, Any]) -> _Parsed:
    bits, group_size = _choice(settings, "bits", _PACKED_BITS), int(settings.get("group_size", -1))
    layout = _choice(settings, "checkpoint_format", ("gptq", "gptq_v2"), settings.get("format") or "gptq")
    _choice(settings, "pack_dtype", ("int32",), "int32")
    _choice(settings, "data_type", ("int",), "int")
    read = partial(layouts.gptq, bits=bits, group_size=group_size, zeros_minus_one=layout == "gptq")
    return _integers(bits, group_size), read


def _awq(settings: Mapping[str, Any]) -> _Parsed:
    _choice(settings, "bits", (4,), settings.get("w_bit") or 4)
    _choice(settings, "version", ("gemm",), settings.get("format") or "gemm")
    _choice(settings, "zero_point", (True,), True)
    if "llm" in str(settings.get("backend")).lower():
        raise ValueError("its backend is llm-awq, and not autoawq")
    group_size = int(settings.get("group_size", settings.get("q_group_size", 128)))
    return _integers(4, group_size), partial(layouts.awq, group_size=group_size)


def _fp8(settings: Mapping[str, Any]) -> _Parsed:
    block = settings.get("weight_block_size")
    inputs = _choice(settings, "activation_scheme", ("dynamic", "static"), "dynamic")
    weight_format = WeightFormat(element="fp8", group_size=int(block[-1]) if block else 0, fp8_inputs=inputs)
    return weight_format, partial(layouts.unpacked, block=block)


def _mxfp4(settings: Mapping[str, Any]) -> _Parsed:
    return WeightFormat(element="fp4", group_size=MXFP4_GROUP_SIZE), layouts.mxfp4


def _weight_groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _compressed_tensors(settings: Mapping[str, Any]) -> _Parsed:
    _choice(settings, "format", _COMPRESSED_FORMATS)
    _choice(settings.get("sparsity_config") or {}, "format", ("dense",), "dense")
    kinds, formats = set(), []
    for group in _weight_groups(settings):
        weights, inputs = group["weights"], group.get("input_activations") or {}
        _choice(group, "format", _COMPRESSED_FORMATS, _COMPRESSED_FORMATS[0])
        _choice(weights, "strategy", ("tensor", "channel", "group", "block"), "tensor")
        is_float = weights.get("type") == "float"
        bits = _choice(weights, "num_bits", (8,) if is_float else _PACKED_BITS, 8)
        block = tuple(map(int, re.findall(r"\d+", str(weights.get("block_structure")))))
        kinds.add((bits, block))
        formats.append(_integers(bits, block[-1] if block else int(weights.get("group_size") or 0)))
        if is_float:
            scaling = "dynamic" if inputs.get("dynamic") else "static" if inputs else None
            formats[-1] = replace(formats[-1], element="fp8", fp8_inputs=scaling)
    if len(kinds) != 1:
        raise ValueError("its config_groups must all have the same num_bits and block_structure")
    [(bits, block)] = kinds
    # The plan counts the smallest groups. Inputs are in FP8 only if every group asks for that alike.
    weight_format = min(formats, key=lambda each: each.group_size or math.inf)
    if len({each.fp8_inputs for each in formats}) > 1:
        weight_format = replace(weight_format, fp8_inputs=None)
    return (
        weight_format,
        lambda tensors: (
            layouts.pack_quantized(tensors, bits)
            if "weight_packed" in tensors
            else layouts.unpacked(tensors, block, bits)
        ),
    )


_PARSERS = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fp8,
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": _mxfp4,
}
