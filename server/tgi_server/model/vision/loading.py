"""Sizes a model's vision encoder for the plan, and loads it without the text model."""

from typing import Any

import torch
import transformers

from tgi_server.config.config import Config
from tgi_server.layers.linear import frozen, linear_sizes
from tgi_server.model.building import parameters_on_meta, sanitized_config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.linear_loader import LinearLoader
from tgi_server.model.loading import load_other_tensors
from tgi_server.model.unused_tensors import refuse_unused_tensors
from tgi_server.model.vision.families import VISION_TOWERS
from tgi_server.model.vision.towers import VisionTower
from tgi_server.model.weight_source import WeightSource
from tgi_server.planner.specs import VisionSpec

_UNSERVED = (
    # The encoder's pooled output is not used, and transformers may build it without these layers.
    r"vision_\w+\.(head|post_layernorm)\.",
    r"^model\.(layers|embed_tokens|norm)\.",  # Qwen2.5-VL stores its text model under no name of its own
    r"(^|\.)(audio_tower|embed_audio)\.",
)


def vision_spec(checkpoint: Checkpoint, config: Config) -> VisionSpec:
    model = _build_without_text_model(checkpoint.vision_config, "eager")
    tower = VISION_TOWERS[model.config.model_type](model.model)
    # The other encoders' sizes follow from the config alone, and `plan` works without their processor.
    return tower.spec(checkpoint.processor if tower.is_optional else None, config.multimodal.max_image_tokens)


def load_vision_tower(engine_config: EngineConfig) -> VisionTower:
    config, checkpoint, _, device, _ = engine_config
    model = _build_without_text_model(checkpoint.vision_config, device.encoder_attention)
    encoder, reader = VISION_TOWERS[model.config.model_type](model.model), checkpoint.weights()
    float32_source, source = (
        WeightSource(model, reader, dtype) for dtype in (torch.float32, getattr(torch, device.spec.dtype))
    )
    # The text model's tensors were checked when it loaded.
    refuse_unused_tensors(
        model, source, reader, config, [rf"(^|\.)({encoder.text_model_name}|lm_head)\.", *_UNSERVED]
    )
    on_host = tuple(f"model.{name}" for name in encoder.on_host)
    for name, _ in list(model.named_parameters()):
        if name.startswith(on_host):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, frozen(float32_source.read(name).clone()))
    linears = LinearLoader(model, source, device)
    for name in linear_sizes(model):
        linears.load([name])
    load_other_tensors(model, source, device)
    return encoder


def _build_without_text_model(full_config: Any, attention: str) -> Any:
    config = sanitized_config(full_config)
    config.text_config = sanitized_config(config.text_config)
    if getattr(config, "audio_config", None) is not None:
        config.audio_config = None
    with parameters_on_meta():
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    setattr(model.model, VISION_TOWERS[config.model_type].text_model_name, None)
    model.lm_head = None
    return model.eval().requires_grad_(False)
