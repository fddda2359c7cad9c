"""Decides whether a model's images are served, and sizes its vision encoder for the plan."""

import transformers
from packaging.version import Version

from tgi_server.config.config import Config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.structure import ModelStructure
from tgi_server.model.vision.loading import vision_spec
from tgi_server.planner.specs import ModelSpec

# The optional encoders call the stock layers one by one, whose arguments differ in earlier releases.
_FIRST_RELEASE = Version("5.27")


def with_vision(checkpoint: Checkpoint, config: Config, structure: ModelStructure) -> ModelSpec:
    """Adds the vision encoder to the spec, or notes why images that are optional cannot be served."""
    assert checkpoint.tower is not None
    model = structure.spec
    if not checkpoint.tower.is_optional:
        return model.with_vision(vision_spec(checkpoint, config))
    layers = checkpoint.tower.bidirectional_layers(checkpoint.full_config)
    if (cause := _obstacle(checkpoint, config, structure, layers)) is None:
        try:
            return model.with_vision(vision_spec(checkpoint, config), layers)
        except Exception as error:  # whatever is wrong with the encoder's settings, text does not need them
            cause = f"the vision encoder cannot be used ({str(error).strip().rstrip('.')})"
    checkpoint.refuse_images(cause)
    return model


def _obstacle(
    checkpoint: Checkpoint, config: Config, structure: ModelStructure, bidirectional_layers: set[int]
) -> str | None:
    model = structure.spec
    if config.multimodal.max_images == 0:
        return "--max-images is 0"
    if Version(transformers.__version__) < _FIRST_RELEASE:
        return f"they need transformers {_FIRST_RELEASE} or later"
    if not any(checkpoint.folder.glob("*processor_config.json")):
        return "the model has no preprocessor_config.json or processor_config.json"
    if model.adapters.shares_passes:
        return "a prompt that joins a training pass would lose them"
    if checkpoint.full_config.vision_config is None:
        return "the model has no vision encoder"
    if structure.needs_token_ids:
        return "its layers need token ids, which an image does not have"
    if checkpoint.full_config.image_token_id >= model.vocab_size:
        return "the image token is outside the model's vocabulary"
    if bidirectional_layers and model.uses_fallback:
        return "the fallback runner has no mask for them"
    if any(
        len({layer in bidirectional_layers for layer in group.layers}) > 1 for group in model.cache_groups
    ):
        return "layers whose attention is otherwise alike need different masks for them"
    rope = getattr(checkpoint.model_config, "rope_parameters", None) or {}
    if checkpoint.tower is not None and checkpoint.tower.has_grid_positions:
        if model.uses_fallback:
            return "the fallback runner has no M-RoPE"
        if rope.get("rope_type") in ("dynamic", "longrope"):
            return f"M-RoPE is not served with {rope['rope_type']} scaling"
    return None
