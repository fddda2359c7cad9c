"""The vision encoder of each supported family, and how it turns an image's tiles into token embeddings."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

NEWLINE = -1  # in `arrange`'s result, a token that takes the newline embedding


class VisionTower(ABC):
    """One family's vision encoder. `model` is the stock base model. A tile is [1, channels, side, side]."""

    text_model_name: str  # the attribute of `model` that holds the text model
    on_host: tuple[str, ...]  # the submodules and parameters that stay on the host, in float32

    def __init__(self, model: Any) -> None:
        self.model = model

    def prepare(self, tile: Tensor) -> Tensor:
        """Runs the part of the encoder that stays on the host."""
        return tile

    @abstractmethod
    def encode(self, prepared: Tensor) -> Tensor:
        """Encodes a prepared tile on the device, and returns [rows, the text model's hidden size]."""

    def arrange(self, rows: Tensor, sizes: Tensor | None) -> Tensor:
        """Returns, for each token of an image, the index of its encoded row, or NEWLINE.

        `rows` holds those indices as [tiles, rows per tile], and `sizes` is the processor's image sizes.
        """
        return rows.flatten()

    def newline(self) -> Tensor | None:
        """Returns the embedding that separates lines of patches, if the family has one."""
        return None


class LlavaNext(VisionTower):
    """LLaVA-NeXT."""

    text_model_name = "language_model"
    on_host = ("image_newline",)

    def encode(self, prepared: Tensor) -> Tensor:
        config = self.model.config
        states = self.model.vision_tower(prepared, output_hidden_states=True).hidden_states
        selected = config.vision_feature_layer
        layers = [selected] if isinstance(selected, int) else selected
        features = torch.cat([states[layer] for layer in layers], -1)
        class_tokens = int(config.vision_feature_select_strategy == "default")
        return self.model.multi_modal_projector(features[:, class_tokens:])[0]

    def arrange(self, rows: Tensor, sizes: Tensor | None) -> Tensor:
        """Runs the stock packing on row indices, which works because it only rearranges features."""
        strategy, newline = self.model.config.vision_feature_select_strategy, torch.tensor([NEWLINE])
        packed, _ = self.model.pack_image_features([rows[..., None]], sizes, strategy, newline)
        return torch.cat(list(packed)).flatten()

    def newline(self) -> Tensor:
        return self.model.image_newline


class Idefics3(VisionTower):
    """Idefics3 and SmolVLM. Their processor fills every tile, so no patch is masked."""

    text_model_name = "text_model"
    # The position embeddings are looked up with operators that Gaudi lacks.
    on_host = ("vision_model.embeddings",)

    def prepare(self, tile: Tensor) -> Tensor:
        side = tile.shape[-1] // self.model.config.vision_config.patch_size
        return self.model.vision_model.embeddings(tile, torch.ones((1, side, side), dtype=torch.bool))

    def encode(self, prepared: Tensor) -> Tensor:
        vision = self.model.vision_model
        return self.model.connector(vision.post_layernorm(vision.encoder(inputs_embeds=prepared)[0]))[0]


VISION_TOWERS: dict[str, type[VisionTower]] = {
    "idefics3": Idefics3,
    "llava_next": LlavaNext,
    "smolvlm": Idefics3,
}
