"""Where a vision model keeps its parts, and how an image's tiles become its tokens."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

NEWLINE = -1


class Tower(ABC):
    """`model` is the stock base model. Tiles are [1, channels, side, side]."""

    text_part: str
    on_host: tuple[str, ...]  # the parts that stay there, in float32

    def __init__(self, model: Any) -> None:
        self.model = model

    def prepare(self, tile: Tensor) -> Tensor:
        """On the host."""
        return tile

    @abstractmethod
    def encode(self, prepared: Tensor) -> Tensor:
        """On the device: [rows, the text model's hidden size]."""

    def arrange(self, rows: Tensor, sizes: Tensor | None) -> Tensor:
        """For each token of an image, its number among `rows`, [tiles, rows a tile]; or NEWLINE."""
        return rows.flatten()

    def newline(self) -> Tensor | None:
        return None


class LlavaNext(Tower):
    text_part = "language_model"
    on_host = ("image_newline",)

    def encode(self, prepared: Tensor) -> Tensor:
        config = self.model.config
        states = self.model.vision_tower(prepared, output_hidden_states=True).hidden_states
        chosen = config.vision_feature_layer
        features = torch.cat(
            [states[layer] for layer in ([chosen] if isinstance(chosen, int) else chosen)], -1
        )
        class_tokens = int(config.vision_feature_select_strategy == "default")
        return self.model.multi_modal_projector(features[:, class_tokens:])[0]

    def arrange(self, rows: Tensor, sizes: Tensor | None) -> Tensor:
        """The stock packing only moves features, so it can be run on their numbers."""
        strategy, newline = self.model.config.vision_feature_select_strategy, torch.tensor([NEWLINE])
        packed, _ = self.model.pack_image_features([rows[..., None]], sizes, strategy, newline)
        return torch.cat(list(packed)).flatten()

    def newline(self) -> Tensor:
        return self.model.image_newline


class Idefics3(Tower):
    """SmolVLM. Its processor fills every tile, so no patch is masked."""

    text_part = "text_model"
    # It looks its positions up with operators that a card lacks.
    on_host = ("vision_model.embeddings",)

    def prepare(self, tile: Tensor) -> Tensor:
        side = tile.shape[-1] // self.model.config.vision_config.patch_size
        return self.model.vision_model.embeddings(tile, torch.ones((1, side, side), dtype=torch.bool))

    def encode(self, prepared: Tensor) -> Tensor:
        vision = self.model.vision_model
        return self.model.connector(vision.post_layernorm(vision.encoder(inputs_embeds=prepared)[0]))[0]


TOWERS: dict[str, type[Tower]] = {"idefics3": Idefics3, "llava_next": LlavaNext, "smolvlm": Idefics3}
# Their text model is served, and their images are refused.
TEXT_ONLY = ("gemma3",)
