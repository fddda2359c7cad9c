"""Reads and writes LoRA adapters in PEFT's format. Every option is either honoured or refused by name."""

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
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.adapters import CONFIG_NAME, AdapterFiles
from tgi_server.protocol.errors import ValidationError

_PREFIX = "base_model.model."
_TEXT_MODEL_PREFIX = re.compile(r"^(model\.language_model|language_model\.model)\.")
_TENSOR_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_A|lora_B)(?:\.default)?\.weight")
# PEFT stores the base's own head and embedding in some adapters.
_BASE_WEIGHT_NAME = re.compile(
    r".+\.base_layer\.(weight|bias)"
    r"|(.+\.)?(lm_head|embed_out|embed_tokens|embed_in|wte|word_embeddings)\.(weight|bias)"
)
MERGE_ADVICE = "merge it into its base model with PEFT"
# These options are applied below, or do not affect inference. Any other must be unset, or have one of the
# accepted values.
_ACCEPTED_OPTIONS = frozenset(
    """alpha_pattern auto_mapping base_model_name_or_path ensure_weight_tying eva_config exclude_modules
    fan_in_fan_out inference_mode layers_pattern layers_to_transform lora_alpha lora_dropout megatron_core
    peft_version qalora_group_size r rank_pattern revision runtime_config target_modules use_rslora""".split()  # noqa: SIM905
)
_ACCEPTED_VALUES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The other initialization methods also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
# The modules that PEFT adapts by default, in one family or another.
_DEFAULT_TARGETS = ("q_proj", "v_proj", "c_attn", "query_key_value", "Wqkv", "qkv_proj")


class LoRAWeights(NamedTuple):
    """One linear layer's LoRA weights, which add `scale` * B @ A to its weight."""

    lora_a: Tensor  # [rank, inputs]
    lora_b: Tensor  # [outputs, rank]
    scale: float


class LoRAAdapter(NamedTuple):
    """A LoRA adapter: its PEFT config, and its weights by the name of the linear layer."""

    config: dict[str, Any]
    layers: dict[str, LoRAWeights]
    base_weights: Mapping[str, Tensor] = {}  # copies of base weights, which `read_checked_adapter` verifies

    @property
    def rank(self) -> int:
        return max(len(lora_weights.lora_a) for lora_weights in self.layers.values())

    def to_files(self) -> AdapterFiles:
        tensors = {
            f"{_PREFIX}{name}.lora_{letter}.weight": tensor.detach().cpu().clone().contiguous()
            for name, lora_weights in self.layers.items()
            for letter, tensor in (("A", lora_weights.lora_a), ("B", lora_weights.lora_b))
        }
        config = json.dumps(self.config, indent=2).encode()
        return AdapterFiles(config, safetensors.torch.save(tensors, {"format": "pt"}))


def _read_config(content: bytes) -> dict[str, Any]:
    try:
        config = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValidationError(f"its {CONFIG_NAME} is not valid JSON ({error})") from None
    if not isinstance(config, dict):
        raise ValidationError(f"its {CONFIG_NAME} is not a JSON object")
    for name, value in config.items():
        if (
            _is_set(name, value)
            and name not in _ACCEPTED_OPTIONS
            and value not in _ACCEPTED_VALUES.get(name, ())
        ):
            raise ValidationError(
                f"`{name:.40}` in its {CONFIG_NAME} is not supported (given: {value!r:.60}); {MERGE_ADVICE}"
            )
    return config


def _is_set(name: str, value: Any) -> bool:
    """Returns whether an option is on. 0 counts as a value, and {} enables a variant with its defaults."""
    if value == {}:
        return name != "loftq_config" and (name.endswith("_config") or name.startswith("use_"))
    return not (value is None or value is False or value in ("", []))


def read_lora(files: AdapterFiles, linears: Mapping[str, LinearSpec]) -> LoRAAdapter:
    """Parses and validates an adapter. `linears` must be those of the whole model, not of one rank."""
    config = _read_config(files.config)
    pairs: dict[str, dict[str, Tensor]] = {}
    stored_names, base_weights = {}, {}
    for key, tensor in _read_tensors(files.weights).items():
        if _BASE_WEIGHT_NAME.fullmatch(key):
            base_weights[key.removeprefix(_PREFIX)] = tensor
            continue
        match = _TENSOR_NAME.fullmatch(key)
        name = match and next((each for each in name_variants(match[1]) if each in linears), None)
        if not (match and name):
            raise ValidationError(
                f"its tensor {key:.120} is not a LoRA weight of a linear layer of this model; "
                f"if the adapter is for this model, {MERGE_ADVICE}"
            )
        if match[2] in pairs.setdefault(name, {}):
            raise ValidationError(f"its tensor {key:.120} is stored twice, under different names")
        pairs[name][match[2]], stored_names[name] = tensor, match[1]
    if not pairs:
        raise ValidationError("it has no LoRA weights")
    _check_targets(config, stored_names, linears)
    layers = {
        name: _layer_weights(config, linears[name], stored_names[name], pair) for name, pair in pairs.items()
    }
    return LoRAAdapter(config, layers, base_weights)


def _check_targets(
    config: dict[str, Any], stored_names: Mapping[str, str], linears: Mapping[str, LinearSpec]
) -> None:
    """Checks that the layers with LoRA weights are those that PEFT would adapt."""
    head = list(linears)[-1]
    try:
        excluded_by = {
            name: _excluding_option(config, stored_names.get(name, name), name == head) for name in linears
        }
    except (TypeError, OverflowError, RecursionError, re.error):
        raise ValidationError(
            f"`target_modules`, `exclude_modules` or `layers_*` in its {CONFIG_NAME} is malformed"
        ) from None
    for name, option in excluded_by.items():
        if option and name in stored_names:
            raise ValidationError(
                f"it has weights for {name}, which `{option}` in its {CONFIG_NAME} leaves out, so PEFT would "
                f"ignore them; correct `{option}`"
            )
        # With the other initializations, a layer without stored weights is left unchanged.
        if not option and name not in stored_names and config.get("init_lora_weights") is False:
            raise ValidationError(
                f"it has no weights for {name}, which PEFT would make random as `init_lora_weights` is "
                "false; correct `target_modules`"
            )


def name_variants(name: str) -> tuple[str, ...]:
    """Returns the names that a layer may have, as the adapter may be for a bare or a multimodal model."""
    in_text_model = _TEXT_MODEL_PREFIX.sub("model.", name)
    in_multimodal = (
        re.sub(r"^model\.", "model.language_model.", in_text_model),
        f"language_model.{in_text_model}",
    )
    return name, f"model.{name}", f"transformer.{name}", in_text_model, *in_multimodal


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


def _layer_weights(
    config: dict[str, Any], linear: LinearSpec, stored_name: str, pair: dict[str, Tensor]
) -> LoRAWeights:
    lora_a, lora_b, name = pair.get("lora_A"), pair.get("lora_B"), linear.name
    rank = _layer_option(config, "r", "rank_pattern", stored_name)
    expected = (rank, linear.inputs), (linear.outputs, rank)
    if lora_a is None or lora_b is None or (lora_a.shape, lora_b.shape) != expected:
        found = [None if each is None else tuple(each.shape) for each in (lora_a, lora_b)]
        raise ValidationError(
            f"its weights for {name} are {found[0]} and {found[1]}, and this model and its config make them "
            f"{expected[0]} and {expected[1]}: is it for another base model?"
        )
    if not (lora_a.float().isfinite().all() and lora_b.float().isfinite().all()):
        raise ValidationError(f"its weights for {name} hold NaN or infinity")
    alpha = _layer_option(config, "lora_alpha", "alpha_pattern", stored_name)
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return LoRAWeights(lora_a.float(), lora_b.float(), scale)


def _layer_option(config: dict[str, Any], key: str, patterns_key: str, name: str) -> float:
    """Returns a layer's rank or alpha. As in PEFT, the first pattern that matches the name's end decides."""
    try:
        patterns = (config.get(patterns_key) or {}).items()
        matching = (value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", name))
        value = next(matching, config.get(key, 8))
        if (key == "r" and value < 1) or not math.isfinite(value):
            raise ValueError
    except (AttributeError, TypeError, ValueError, OverflowError, re.error):
        raise ValidationError(f"`{key}` or `{patterns_key}` in its {CONFIG_NAME} is malformed") from None
    return value


def _excluding_option(config: Mapping[str, Any], name: str, is_head: bool) -> str | None:
    """Returns the option by which PEFT would skip this linear layer, or None if PEFT would adapt it."""
    if _matches_modules(config.get("exclude_modules") or (), name):
        return "exclude_modules"
    targets = config.get("target_modules") or _DEFAULT_TARGETS
    if isinstance(targets, str) and targets.lower() == "all-linear":
        return "target_modules" if is_head else None
    if not _matches_modules(targets, name):
        return "target_modules"
    layer_indices = config.get("layers_to_transform")
    if isinstance(targets, str) or name in targets or layer_indices in (None, []):
        return None
    index = _layer_index(config.get("layers_pattern"), name)
    return (
        None
        if index in ([layer_indices] if isinstance(layer_indices, int) else layer_indices)
        else "layers_to_transform"
    )


def _matches_modules(selection: Any, name: str) -> bool:
    """Matches as PEFT does: a string is a regex for the whole name, and a list holds suffixes."""
    if isinstance(selection, str):
        return bool(re.fullmatch(selection, name))
    return any(f".{name}".endswith(f".{suffix}") for suffix in selection)


def _layer_index(layers_pattern: Any, name: str) -> int | None:
    patterns = [r".*?\.[^.]*"]
    if layers_pattern:
        patterns = [
            rf"(?:^|.*?\.){each}"
            for each in ([layers_pattern] if isinstance(layers_pattern, str) else layers_pattern)
        ]
    matches = (re.match(rf"{pattern}\.(?P<index>\d+)\.", name) for pattern in patterns)
    return next((int(match["index"]) for match in matches if match), None)
