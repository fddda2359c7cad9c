"""PEFT's files for a LoRA adapter. Every option is honoured, or refused by name."""

import io
import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from tgi_server.model.files.repository import first_line
from tgi_server.model.lora.targets import option_that_leaves_out
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.adapters import CONFIG_NAME, AdapterFiles
from tgi_server.protocol.errors import ValidationError

_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_A|lora_B)(?:\.default)?\.weight")
# PEFT stores the base's own head and embedding in some adapters.
_BASE_WEIGHT_NAME = re.compile(
    r".+\.base_layer\.(weight|bias)"
    r"|(.+\.)?(lm_head|embed_out|embed_tokens|embed_in|wte|word_embeddings)\.(weight|bias)"
)
MERGE_IT = "merge it into its base model with PEFT"
# These say how the tensors came to be, or which there are. Any other option must be unset.
_WITHOUT_EFFECT = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules use_rslora""".split()  # noqa: SIM905
)
_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The other methods also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


class Factors(NamedTuple):
    down: Tensor  # [rank, inputs]: PEFT's A
    up: Tensor  # [outputs, rank]: its B
    scale: float


class Lora(NamedTuple):
    config: dict[str, Any]
    layers: dict[str, Factors]
    base_weights: Mapping[str, Tensor] = {}  # stored copies, which `base_weights.py` checks

    @property
    def rank(self) -> int:
        return max(len(factors.down) for factors in self.layers.values())

    def to_files(self) -> AdapterFiles:
        tensors = {
            f"{_PREFIX}{name}.lora_{letter}.weight": tensor.detach().cpu().clone().contiguous()
            for name, factors in self.layers.items()
            for letter, tensor in (("A", factors.down), ("B", factors.up))
        }
        config = json.dumps(self.config, indent=2).encode()
        return AdapterFiles(config, safetensors.torch.save(tensors, {"format": "pt"}))


def read_config(content: bytes) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"its {CONFIG_NAME} is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValidationError(f"its {CONFIG_NAME} is not a JSON object")
    for name, value in config.items():
        if _is_set(name, value) and name not in _WITHOUT_EFFECT and value not in _VALUES.get(name, ()):
            raise ValidationError(
                f"`{name:.40}` in its {CONFIG_NAME} is not supported (given: {value!r:.60}); {MERGE_IT}"
            )
    return config


def _is_set(name: str, value: Any) -> bool:
    """A number is a setting even if it is 0, and an empty object turns a variant on with its defaults."""
    if value == {}:
        return name != "loftq_config" and (name.endswith("_config") or name.startswith("use_"))
    return not (value is None or value is False or value in ("", []))


def read_lora(files: AdapterFiles, linears: Mapping[str, LinearSpec]) -> Lora:
    """`linears` are those of the whole model."""
    config = read_config(files.config)
    pairs: dict[str, dict[str, Tensor]] = {}
    stored_names, base_weights = {}, {}
    for key, tensor in _read_tensors(files.weights).items():
        if _BASE_WEIGHT_NAME.fullmatch(key):
            base_weights[key.removeprefix(_PREFIX)] = tensor
            continue
        match = _TENSOR_NAME.fullmatch(key)
        name = match and next((each for each in spellings(match[1]) if each in linears), None)
        if not (match and name):
            raise ValidationError(
                f"its tensor {key:.120} is not a LoRA factor of a linear layer of this model; "
                f"if the adapter is for this model, {MERGE_IT}"
            )
        if match[2] in pairs.setdefault(name, {}):
            raise ValidationError(f"its tensor {key:.120} is stored twice, under different names")
        pairs[name][match[2]], stored_names[name] = tensor, match[1]
    if not pairs:
        raise ValidationError("it has no LoRA factor")
    _check_targets(config, stored_names, linears)
    layers = {name: _factors(config, linears[name], stored_names[name], pair) for name, pair in pairs.items()}
    return Lora(config, layers, base_weights)


def _check_targets(
    config: dict[str, Any], stored_names: Mapping[str, str], linears: Mapping[str, LinearSpec]
) -> None:
    """The layers that have factors must be those that PEFT would adapt."""
    head = list(linears)[-1]
    try:
        left_out = {
            name: option_that_leaves_out(config, stored_names.get(name, name), name == head)
            for name in linears
        }
    except (TypeError, OverflowError, RecursionError, re.error):
        raise ValidationError(
            f"`target_modules`, `exclude_modules` or `layers_*` in its {CONFIG_NAME} is malformed"
        ) from None
    for name, option in left_out.items():
        if option and name in stored_names:
            raise ValidationError(
                f"it has factors for {name}, which `{option}` in its {CONFIG_NAME} leaves out, so PEFT would "
                f"ignore them; correct `{option}`"
            )
        # With the other initialisations, a layer without stored factors adds nothing.
        if not option and name not in stored_names and config.get("init_lora_weights") is False:
            raise ValidationError(
                f"it has no factors for {name}, which PEFT would make random as `init_lora_weights` is "
                "false; correct `target_modules`"
            )


def spellings(name: str) -> tuple[str, ...]:
    """It may have been trained on the bare model, without the head."""
    return name, f"model.{name}", f"transformer.{name}"


def _read_tensors(content: bytes) -> dict[str, Tensor]:
    try:
        if content[8:9] == b"{":
            return safetensors.torch.load(content)
        tensors = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        return {str(name): tensor.detach() for name, tensor in tensors.items()}
    except Exception as error:
        raise ValidationError(
            f"its weights are damaged, or are more than tensors ({first_line(error):.100})"
        ) from None


def _factors(
    config: dict[str, Any], linear: LinearSpec, stored_name: str, pair: dict[str, Tensor]
) -> Factors:
    down, up, name = pair.get("lora_A"), pair.get("lora_B"), linear.name
    rank = _option(config, "r", "rank_pattern", stored_name)
    wanted = (rank, linear.inputs), (linear.outputs, rank)
    if down is None or up is None or (down.shape, up.shape) != wanted:
        given = [None if each is None else tuple(each.shape) for each in (down, up)]
        raise ValidationError(
            f"its factors of {name} are {given[0]} and {given[1]}, and this model and its config make them "
            f"{wanted[0]} and {wanted[1]}: is it for another base model?"
        )
    if not (down.float().isfinite().all() and up.float().isfinite().all()):
        raise ValidationError(f"its factors of {name} hold NaN or infinity")
    alpha = _option(config, "lora_alpha", "alpha_pattern", stored_name)
    return Factors(down.float(), up.float(), alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def _option(config: dict[str, Any], key: str, patterns_key: str, name: str) -> float:
    """The first pattern that matches the end of the name decides, as in PEFT."""
    try:
        patterns = (config.get(patterns_key) or {}).items()
        matching = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", name))
        value = next(matching, config.get(key, 8))
        if (key == "r" and value < 1) or not math.isfinite(value):
            raise ValueError
    except (AttributeError, TypeError, ValueError, OverflowError, re.error):
        raise ValidationError(f"`{key}` or `{patterns_key}` in its {CONFIG_NAME} is malformed") from None
    return value
