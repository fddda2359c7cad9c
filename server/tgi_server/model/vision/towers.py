"""What a vision encoder does for the server, and the encoders that take tiles of one size."""

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
import transformers
from msgspec.structs import replace
from torch import Tensor

from tgi_server.planner.specs import VisionSpec

MAX_ASPECT_RATIO = 200
LIVE_WIDEST = 3  # how many tensors of the MLP's width are alive at once
NEWLINE = -1  # in `arrange`'s result, a token that takes the newline embedding


class VisionTower(ABC):
    """One family's vision encoder. `model` is the stock base model. A tile is what it encodes at once."""

    text_model_name: str  # the attribute of `model` that holds the text model
    on_host: tuple[str, ...] = ()  # the submodules and parameters that stay on the host, in float32
    is_optional = False  # whether the checkpoint is served for text where its images cannot be
    has_grid_positions = False  # as in `VisionSpec`

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def load_processor(folder: Path, config: Any, trust_remote_code: bool) -> Any:
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)

    @staticmethod
    def marker(config: Any) -> tuple[int, ...]:
        """Returns the tokens that a chat template writes for an image."""
        return (config.image_token_id,)

    @staticmethod
    def expansion(config: Any) -> tuple[int | str, ...]:
        """Returns the tokens and the text that replace the marker, if those merge with the text around it."""
        return ()

    @staticmethod
    def bidirectional_layers(config: Any) -> set[int]:
        """Returns the text layers in which an image's tokens also attend to its later ones."""
        return set()

    @staticmethod
    def tiles_and_sizes(processed: Any) -> tuple[Tensor, Tensor | None]:
        """Returns those of one image, from the processor's result."""
        return processed["pixel_values"][0], processed.get("image_sizes")

    def grid(self, sizes: Tensor | None) -> tuple[int, int] | None:
        """Returns an image's height and width in tokens, if its tokens are one rectangle."""
        return None

    def num_parameters(self) -> int:
        return sum(each.numel() for each in self.model.parameters())

    def spec(self, processor: Any, max_image_tokens: int) -> VisionSpec:
        vision = self.model.config.vision_config
        patches = (vision.image_size // vision.patch_size) ** 2 + 1
        widths = (
            LIVE_WIDEST * vision.intermediate_size
            + vision.num_hidden_layers * vision.hidden_size
            + 2 * vision.num_attention_heads * patches
        )
        return VisionSpec(
            parameters=self.num_parameters(), tile_pixels=vision.image_size, workspace_values=patches * widths
        )

    def prepare(self, tile: Tensor, sizes: Tensor | None) -> Tensor:
        """Runs the part of the encoder that stays on the host, on a batch of one tile."""
        return tile

    @abstractmethod
    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        """Encodes a prepared float32 tile on the device, and returns [rows, the text model's hidden size]."""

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

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        config = self.model.config
        states = self.model.vision_tower(prepared.to(dtype), output_hidden_states=True).hidden_states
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

    def prepare(self, tile: Tensor, sizes: Tensor | None) -> Tensor:
        side = tile.shape[-1] // self.model.config.vision_config.patch_size
        return self.model.vision_model.embeddings(tile, torch.ones((1, side, side), dtype=torch.bool))

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        vision = self.model.vision_model
        encoded = vision.encoder(inputs_embeds=prepared.to(dtype))[0]
        return self.model.connector(vision.post_layernorm(encoded))[0]


class Gemma3(VisionTower):
    """Gemma 3, whose processor scales an image to one tile."""

    text_model_name = "language_model"
    is_optional = True

    @staticmethod
    def marker(config: Any) -> tuple[int, ...]:
        return (config.boi_token_id,)

    @staticmethod
    def expansion(config: Any) -> tuple[int | str, ...]:
        return "\n\n", config.boi_token_id, config.image_token_id, config.eoi_token_id, "\n\n"

    @staticmethod
    def bidirectional_layers(config: Any) -> set[int]:
        return set(range(config.text_config.num_hidden_layers))

    @staticmethod
    def tiles_and_sizes(processed: Any) -> tuple[Tensor, Tensor | None]:
        return processed["pixel_values"], None

    def grid(self, sizes: Tensor | None) -> tuple[int, int]:
        side = self.model.multi_modal_projector.tokens_per_side
        return side, side

    def spec(self, processor: Any, max_image_tokens: int) -> VisionSpec:
        size, side = processor.image_processor.size, self.model.config.vision_config.image_size
        if (size["height"], size["width"]) != (side, side):
            raise ValueError("its processor and its config.json disagree on the size of an image")
        return replace(super().spec(processor, max_image_tokens), unsplit_tokens=math.prod(self.grid(None)))

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        vision = self.model.vision_tower
        encoded = vision.encoder(inputs_embeds=vision.embeddings(prepared.to(dtype)))[0]
        return self.model.multi_modal_projector(vision.post_layernorm(encoded))[0]
