"""The vision encoders that take a whole image of any size, as one tile whose patches are padded to a bucket.

A prepared image has a row for each patch, and the patches of one token are neighbours. The columns are the
patch's row and column in the image, its window counted from 1, and its values. Padding is all zeros.
"""

import importlib
import math
from abc import abstractmethod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.model.vision.attention import IMPLEMENTATION, QUERY_BLOCK, Segments
from tgi_server.model.vision.processor import PixtralProcessor, without_other_media
from tgi_server.model.vision.towers import LIVE_WIDEST, MAX_ASPECT_RATIO, VisionTower
from tgi_server.planner.limits import ceil_div
from tgi_server.planner.specs import VisionSpec

_WINDOW, _VALUES = 2, 3  # columns
_LIVE_HIDDEN = 12  # how many tensors of the encoder's width are alive at once
_LIVE_SCORES = 3
_OTHER_PATCHES = "its processor and its config.json disagree on the size of a patch"


class PatchTower(VisionTower):
    """What these encoders share: the order of the patches, their masks and their sizes."""

    text_model_name = "language_model"
    is_optional = True
    encoder_name: str  # the attribute of `model` that holds the encoder

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self._encoder = getattr(model, self.encoder_name)
        self._config = config = self._encoder.config
        merge = getattr(config, "spatial_merge_size", None) or getattr(config, "pooling_kernel_size", None)
        self._merge: int = merge or model.config.spatial_merge_size  # a token's side, in patches
        # These layers' outputs become deepstack features.
        self._tapped = list(getattr(config, "deepstack_visual_indexes", None) or ())
        self._is_fused = config._attn_implementation == "sdpa"
        config._attn_implementation = IMPLEMENTATION

    @staticmethod
    def load_processor(folder: Path, config: Any, trust_remote_code: bool) -> Any:
        return without_other_media(folder, config)

    @abstractmethod
    def _patch_grid(self, sizes: Tensor) -> tuple[int, int]:
        """Returns an image's height and width in patches."""

    @abstractmethod
    def _max_tokens(self, processor: Any) -> int:
        """Returns the most tokens that the processor makes of an image."""

    def grid(self, sizes: Any) -> tuple[int, int]:
        height, width = self._patch_grid(sizes)
        return height // self._merge, width // self._merge

    def spec(self, processor: Any, max_image_tokens: int) -> VisionSpec:
        config, patches = self._config, self._merge**2
        per_patch = (
            LIVE_WIDEST * config.intermediate_size
            + _LIVE_HIDDEN * config.hidden_size
            + _LIVE_SCORES * config.num_attention_heads * QUERY_BLOCK
        )
        max_tokens = min(self._max_tokens(processor), max_image_tokens)
        return VisionSpec(
            parameters=self.num_parameters(),
            tile_pixels=None,
            workspace_values=patches * per_patch,
            max_tokens=max_tokens,
            unsplit_tokens=max_tokens if self.bidirectional_layers(self.model.config) else 0,
            patches_per_token=patches,
            has_grid_positions=self.has_grid_positions,
            deepstack_layers=len(self._tapped),
        )

    def _rows(self, sizes: Tensor, *values: Tensor) -> Tensor:
        """Returns a prepared image that is one window. `values` are in the order of the tokens."""
        height, width = self._patch_grid(sizes)
        places = torch.cartesian_prod(torch.arange(height), torch.arange(width)).view(height, width, 2)
        return torch.cat([self._by_token(places), torch.ones(height * width, 1), *values], 1)

    def _by_token(self, image: Tensor) -> Tensor:
        """Turns [height, width, ...] in patches into [patches, values], in the order of the tokens."""
        squares = image.flatten(2).unflatten(1, (-1, self._merge)).unflatten(0, (-1, self._merge))
        return squares.transpose(1, 2).flatten(0, 3)

    def _whole_image(self, prepared: Tensor) -> Segments:
        return Segments(prepared[:, _WINDOW].clamp(max=1), self._is_fused)

    def _embed_patches(self, convolution: Any, prepared: Tensor) -> Tensor:
        """Applies a convolution whose stride is its size, which is a matrix product."""
        weight = convolution.weight.flatten(1)
        pixels = prepared[:, _VALUES : _VALUES + weight.shape[1]]
        return nn.functional.linear(pixels.to(weight.dtype), weight, convolution.bias)


class Mistral3(PatchTower):
    """Mistral 3, whose encoder is Pixtral's."""

    encoder_name = "vision_tower"

    @staticmethod
    def load_processor(folder: Path, config: Any, trust_remote_code: bool) -> Any:
        return PixtralProcessor(folder, config)

    @staticmethod
    def tiles_and_sizes(processed: Any) -> tuple[Tensor, Tensor | None]:
        return processed["pixel_values"], torch.as_tensor(processed["image_sizes"])

    def _patch_grid(self, sizes: Tensor) -> tuple[int, int]:
        height, width = (sizes[0] // self._config.patch_size).tolist()
        return height, width

    def _max_tokens(self, processor: Any) -> int:
        size = processor.image_processor.size
        side = size.get("longest_edge") or max(size["height"], size["width"])
        return ceil_div(side, self._config.patch_size * self._merge) ** 2

    def prepare(self, tile: Tensor, sizes: Any) -> Tensor:
        side = self._config.patch_size
        patches = tile[0].unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4)
        return self._rows(sizes, self._by_token(patches))

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        encoder, projector = self._encoder, self.model.multi_modal_projector
        hidden = encoder.ln_pre(self._embed_patches(encoder.patch_conv, prepared))[None]
        options = {
            "position_embeddings": encoder.rotary_emb(hidden, prepared[:, :_WINDOW]),
            "segments": self._whole_image(prepared),
        }
        selected, layers = self.model.config.vision_feature_layer, encoder.transformer.layers
        wanted = [
            each % (len(layers) + 1) for each in ([selected] if isinstance(selected, int) else selected)
        ]
        states = {0: hidden}
        for number, layer in enumerate(layers, 1):
            hidden = layer(hidden, None, **options)
            if number in wanted:
                states[number] = hidden
        features = projector.norm(torch.cat([states[number][0] for number in wanted], -1))
        # The stock merger needs the image's shape, only to bring each token's patches together.
        squares = features.unflatten(0, (-1, self._merge**2)).transpose(1, 2).flatten(1)
        return projector.linear_2(
            projector.act(projector.linear_1(projector.patch_merger.merging_layer(squares)))
        )


class _Qwen(PatchTower):
    """Qwen's encoders, whose processor has already put the patches in the order of the tokens."""

    encoder_name = "visual"
    has_grid_positions = True

    @staticmethod
    def tiles_and_sizes(processed: Any) -> tuple[Tensor, Tensor | None]:
        return processed["pixel_values"][None], processed["image_grid_thw"]

    @staticmethod
    def marker(config: Any) -> tuple[int, ...]:
        return config.vision_start_token_id, config.image_token_id, config.vision_end_token_id

    def _patch_grid(self, sizes: Tensor) -> tuple[int, int]:
        _, height, width = sizes[0].tolist()
        return height, width

    def _max_tokens(self, processor: Any) -> int:
        images, config = processor.image_processor, self._config
        if (images.patch_size, images.merge_size, images.temporal_patch_size) != (
            config.patch_size,
            self._merge,
            config.temporal_patch_size,
        ):
            raise ValueError(_OTHER_PATCHES)
        pixels = images.size["longest_edge"]
        # The processor rounds a narrow image's short side up to one token, and may then pass its own limit.
        tokens = pixels // (config.patch_size * self._merge) ** 2
        return max(tokens, math.isqrt(MAX_ASPECT_RATIO * (tokens + 1)) + 1)

    def _run_block(self, block: Any, hidden: Tensor, rotation: Any, segments: Segments) -> Tensor:
        return block(hidden, cu_seqlens=None, max_seqlen=0, position_embeddings=rotation, segments=segments)

    @property
    def _utilities(self) -> Any:
        return importlib.import_module("transformers.vision_utils")  # transformers 4 lacks it


class Qwen25VL(_Qwen):
    """Qwen2.5-VL. Most of its layers attend within windows, so the tokens are encoded window by window."""

    def _windows(self, sizes: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the tokens in the order of their windows, and the patch at which each window starts."""
        config = self._config
        return self._utilities.get_vision_window_index(
            sizes, self._merge, config.window_size, config.patch_size
        )

    def prepare(self, tile: Tensor, sizes: Any) -> Tensor:
        order, starts = self._windows(sizes)
        rows = self._rows(sizes, tile[0]).unflatten(0, (len(order), -1))[order].flatten(0, 1)
        rows[:, _WINDOW] = torch.repeat_interleave(starts.diff()) + 1
        return rows

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        encoder, config = self._encoder, self._config
        hidden = self._embed_patches(encoder.patch_embed.proj, prepared)
        rotation, whole = encoder.rotary_emb(hidden, prepared[:, :_WINDOW]), self._whole_image(prepared)
        windows = Segments(
            prepared[:, _WINDOW], self._is_fused, (config.window_size // config.patch_size) ** 2
        )
        for index, block in enumerate(encoder.blocks):
            segments = whole if index in config.fullatt_block_indexes else windows
            hidden = self._run_block(block, hidden, rotation, segments)
        return encoder.merger(hidden)

    def arrange(self, rows: Tensor, sizes: Any) -> Tensor:
        return self._windows(sizes)[0].argsort()


class Qwen3VL(_Qwen):
    """Qwen3-VL and Qwen 3.5. Any deepstack features follow the embedding in each encoded row."""

    on_host = ("visual.pos_embed",)

    def prepare(self, tile: Tensor, sizes: Any) -> Tensor:
        encoder = self._encoder
        indices, weights = self._utilities.get_vision_interpolation_indices_and_weights(
            sizes,
            encoder.num_grid_per_side,
            mode=encoder.interpolation_mode,
            align_corners=encoder.interpolation_align_corners,
            spatial_merge_size=self._merge,
        )
        table = encoder.pos_embed.weight
        learned = nn.functional.embedding_bag(indices, table, mode="sum", per_sample_weights=weights)
        return self._rows(sizes, tile[0], learned)

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        encoder, tapped = self._encoder, self._tapped
        hidden = self._embed_patches(encoder.patch_embed.proj, prepared)
        hidden = hidden + prepared[:, -hidden.shape[1] :].to(hidden.dtype)
        rotation, whole = encoder.rotary_emb(hidden, prepared[:, :_WINDOW]), self._whole_image(prepared)
        deepstack = []
        for index, block in enumerate(encoder.blocks):
            hidden = self._run_block(block, hidden, rotation, whole)
            if index in tapped:
                deepstack.append(encoder.deepstack_merger_list[tapped.index(index)](hidden))
        return torch.cat([encoder.merger(hidden), *deepstack], 1)


class Gemma4(PatchTower):
    """Gemma 4. Its processor scales an image to a budget of tokens, and lists the patches line by line."""

    encoder_name = "vision_tower"

    @staticmethod
    def bidirectional_layers(config: Any) -> set[int]:
        text = config.text_config
        sliding = {index for index, kind in enumerate(text.layer_types) if kind == "sliding_attention"}
        return sliding if text.use_bidirectional_attention == "vision" else set()

    @staticmethod
    def tiles_and_sizes(processed: Any) -> tuple[Tensor, Tensor | None]:
        return processed["pixel_values"], processed["image_position_ids"][0].amax(0) + 1

    def _patch_grid(self, sizes: Tensor) -> tuple[int, int]:
        width, height = sizes.tolist()
        return height, width

    def _max_tokens(self, processor: Any) -> int:
        images = processor.image_processor
        if (images.patch_size, images.pooling_kernel_size) != (self._config.patch_size, self._merge):
            raise ValueError(_OTHER_PATCHES)
        return images.max_soft_tokens

    def prepare(self, tile: Tensor, sizes: Any) -> Tensor:
        height, width = self._patch_grid(sizes)
        return self._rows(sizes, self._by_token(tile[0, : height * width].view(height, width, -1)))

    def encode(self, prepared: Tensor, dtype: torch.dtype) -> Tensor:
        vision = self._encoder
        places = torch.stack([prepared[:, 1], prepared[:, 0]], 1).long()[None]  # the column comes first
        hidden = vision.patch_embedder(prepared[None, :, _VALUES:], places, prepared[None, :, _WINDOW] == 0)
        rotation, whole = vision.encoder.rotary_emb(hidden, places), self._whole_image(prepared)
        for layer in vision.encoder.layers:
            hidden = layer(hidden, position_embeddings=rotation, position_ids=places, segments=whole)
        # The stock pooler drops the padding, which would make a shape depend on the image.
        pooled = hidden[0].float().unflatten(0, (-1, self._merge**2)).mean(1) * vision.pooler.root_hidden_size
        if self._config.standardize:
            pooled = (pooled - vision.std_bias.float()) * vision.std_scale.float()
        return self.model.embed_vision(pooled.to(dtype))
