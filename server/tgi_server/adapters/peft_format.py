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

from tgi_protocol.adapters import CONFIG_NAME, AdapterFiles
from tgi_protocol.errors import ValidationError
from tgi_server.model.repository import first_line
from tgi_server.plan.facts import LinearFacts

_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_A|lora_B|base_layer)(?:\.default)?\.weight")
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
        if value and name not in _WITHOUT_EFFECT and value not in _VALUES.get(name, ()):
            raise ValidationError(
                f"`{name:.40}` in its {CONFIG_NAME} is not supported (given: {value!r:.60}); "
                "merge it into its base model with PEFT"
            )
    return config


def read_lora(files: AdapterFiles, linears: Mapping[str, LinearFacts]) -> Lora:
    """`linears` are those of the whole model."""
    config = read_config(files.config)
    pairs: dict[str, dict[str, Tensor]] = {}
    for key, tensor in _read_tensors(files.weights).items():
        match = _TENSOR_NAME.fullmatch(key)
        name = match and next((each for each in _spellings(match[1]) if each in linears), None)
        if not (match and name):
            raise ValidationError(
                f"its tensor {key:.120} is not a LoRA factor of a linear layer of this model"
            )
        pairs.setdefault(name, {})[match[2]] = tensor
    if not pairs:
        raise ValidationError("it has no tensor")
    return Lora(config, {name: _factors(config, linears[name], pair) for name, pair in pairs.items()})


def _spellings(name: str) -> tuple[str, ...]:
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


def _factors(config: dict[str, Any], linear: LinearFacts, pair: dict[str, Tensor]) -> Factors:
    """PEFT also stores the base weight of a targeted head, which is the model's own."""
    down, up, name = pair.get("lora_A"), pair.get("lora_B"), linear.name
    rank = _option(config, "r", "rank_pattern", name)
    wanted = (rank, linear.inputs), (linear.outputs, rank)
    if down is None or up is None or (down.shape, up.shape) != wanted:
        given = [None if each is None else tuple(each.shape) for each in (down, up)]
        raise ValidationError(
            f"its factors of {name} are {given[0]} and {given[1]}, and this model and its config make them "
            f"{wanted[0]} and {wanted[1]}: is it for another base model?"
        )
    if not (down.float().isfinite().all() and up.float().isfinite().all()):
        raise ValidationError(f"its factors of {name} hold NaN or infinity")
    alpha = _option(config, "lora_alpha", "alpha_pattern", name)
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
