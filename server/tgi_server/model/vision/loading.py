"""A vision model without its text model: its size for the plan, and then its weights."""

from typing import Any

import torch
import transformers

from tgi_server.layers.linear import frozen, linear_sizes
from tgi_server.model.building import parameters_on_meta, safe_copy
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.loading import load_linears, load_the_rest
from tgi_server.model.source import Source
from tgi_server.model.unused_tensors import refuse_unused_tensors
from tgi_server.model.vision.families import TOWERS, Tower
from tgi_server.planner.specs import VisionSpec

_LIVE_WIDEST = 3
# The tower's pooled output is not used, and transformers may build it without these.
_POOLING = (r"vision_\w+\.(head|post_layernorm)\.",)


def vision_spec(whole_config: Any) -> VisionSpec:
    vision = whole_config.vision_config
    patches = (vision.image_size // vision.patch_size) ** 2 + 1
    widths = (
        _LIVE_WIDEST * vision.intermediate_size
        + vision.num_hidden_layers * vision.hidden_size
        + 2 * vision.num_attention_heads * patches
    )
    return VisionSpec(
        parameters=sum(each.numel() for each in _build(whole_config, "eager").model.parameters()),
        tile_pixels=vision.image_size,
        workspace_values=patches * widths,
    )


def load_tower(engine_config: EngineConfig) -> Tower:
    config, checkpoint, _, device, _ = engine_config
    whole = _build(checkpoint.vision_config, device.encoder_attention)
    tower, reader = TOWERS[whole.config.model_type](whole.model), checkpoint.weights()
    exact, source = (
        Source(whole, reader, dtype) for dtype in (torch.float32, getattr(torch, device.spec.dtype))
    )
    # The text model's tensors have been checked with the text model.
    refuse_unused_tensors(whole, source, reader, config, [rf"(^|\.)({tower.text_part}|lm_head)\.", *_POOLING])
    on_host = tuple(f"model.{name}" for name in tower.on_host)
    for name, _ in list(whole.named_parameters()):
        if name.startswith(on_host):
            owner, _, own = name.rpartition(".")
            setattr(whole.get_submodule(owner), own, frozen(exact.read(name).clone()))
    for name in linear_sizes(whole):
        load_linears(whole, (name,), source, device.pack_linear)
    load_the_rest(whole, source, device)
    return tower


def _build(whole_config: Any, attention: str) -> Any:
    config = safe_copy(whole_config)
    config.text_config = safe_copy(config.text_config)
    with parameters_on_meta():
        whole = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation=attention)
    setattr(whole.model, TOWERS[config.model_type].text_part, None)
    whole.lm_head = None
    return whole.eval().requires_grad_(False)
