"""Sizes a model's vision encoder for the plan, and loads it without the text model."""

from typing import Any

import torch
import transformers

from tgi_server.layers.linear import frozen, linear_sizes
from tgi_server.model.building import parameters_on_meta, sanitized_config
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.loading import load_linears, load_other_tensors
from tgi_server.model.unused_tensors import refuse_unused_tensors
from tgi_server.model.vision.towers import VISION_TOWERS, VisionTower
from tgi_server.model.weight_source import WeightSource
from tgi_server.planner.specs import VisionSpec

_LIVE_WIDEST = 3  # how many tensors of the MLP's width are alive at once
# The encoder's pooled output is not used, and transformers may build it without these layers.
_POOLING = (r"vision_\w+\.(head|post_layernorm)\.",)


def vision_spec(full_config: Any) -> VisionSpec:
    vision = full_config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2 + 1
    widths = (
        _LIVE_WIDEST * vision.intermediate_size
        + vision.num_hidden_layers * vision.hidden_size
        + 2 * vision.num_attention_heads * patches
    )
    return VisionSpec(
        parameters=sum(
            each.numel() for each in _build_without_text_model(full_config, "eager").model.parameters()
        ),
        tile_pixels=vision.image_size,
        workspace_values=patches * widths,
    )


def load_vision_tower(engine_config: EngineConfig) -> VisionTower:
    config, checkpoint, _, device, _ = engine_config
    model = _build_without_text_model(checkpoint.vision_config, device.encoder_attention)
    encoder, reader = VISION_TOWERS[model.config.model_type](model.model), checkpoint.weights()
    float32_source, source = (
        WeightSource(model, reader, dtype) for dtype in (torch.float32, getattr(torch, device.spec.dtype))
    )
    # The text model's tensors were checked when it loaded.
    refuse_unused_tensors(
        model, source, reader, config, [rf"(^|\.)({encoder.text_model_name}|lm_head)\.", *_POOLING]
    )
    on_host = tuple(f"model.{name}" for name in encoder.on_host)
    for name, _ in list(model.named_parameters()):
        if name.startswith(on_host):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, frozen(float32_source.read(name).clone()))
    for name in linear_sizes(model):
        load_linears(model, (name,), source, device.pack_linear)
    load_other_tensors(model, source, device)
    return encoder


def _build_without_text_model(full_config: Any, attention: str) -> Any:
    config = sanitized_config(full_config)
    config.text_config = sanitized_config(config.text_config)
    with parameters_on_meta():
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    setattr(model.model, VISION_TOWERS[config.model_type].text_model_name, None)
    model.lm_head = None
    return model.eval().requires_grad_(False)
