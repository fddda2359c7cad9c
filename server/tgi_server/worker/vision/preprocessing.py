"""Turns an image file into tiles and token ids, with the model's own processor."""

import io
import warnings
from typing import Any, NamedTuple

import PIL.Image
from torch import Tensor

from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.vision.towers import MAX_ASPECT_RATIO, VisionTower
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import ImageTokens
from tgi_server.utils.pixels import to_upright_rgb

# Pillow reads dozens more, some through other programs. It has AVIF from release 11.3.
PIL.Image.init()
_FORMATS = tuple(
    name for name in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF") if name in PIL.Image.OPEN
)


class ProcessedImage(NamedTuple):
    tokens: ImageTokens  # what stands for it in a prompt, the frame around its own tokens included
    tiles: Tensor  # along the first axis
    sizes: Tensor | None  # the image's, as the processor gives them
    features: dict[int, Any]  # by tile, for those that the vision encoder has encoded

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes + sum(rows.nbytes for rows in list(self.features.values()))


class ImagePreprocessor:
    def __init__(self, engine_config: EngineConfig, tower: VisionTower) -> None:
        config, checkpoint, _, _, plan = engine_config
        assert plan.model.vision is not None
        self._processor = checkpoint.processor
        # A marker that the front end expands comes back with its frame, which the prompt has already.
        self._is_framed = bool(tower.expansion(checkpoint.full_config))
        marker = checkpoint.image_marker if self._is_framed else checkpoint.image_token
        self._marker = marker(checkpoint.processor.tokenizer)
        self._marker_id = checkpoint.full_config.image_token_id
        self._tower = tower
        self._has_grid_positions = plan.model.vision.has_grid_positions
        limits = [(plan.limits.max_input_tokens, "--max-input-tokens")]
        if plan.model.vision.max_tokens:
            limits.append((plan.model.vision.max_tokens, "--max-image-tokens"))
        if plan.model.vision.unsplit_tokens:
            limits.append((plan.limits.max_batch_prefill_tokens, "--max-batch-prefill-tokens"))
        self._max_tokens, self._tokens_flag = min(limits, key=lambda limit: limit[0])
        self._max_pixels = config.multimodal.max_image_pixels
        # Pillow's own limit is process-wide, so it is raised only if the user has asked for more.
        if PIL.Image.MAX_IMAGE_PIXELS is not None and self._max_pixels > PIL.Image.MAX_IMAGE_PIXELS:
            PIL.Image.MAX_IMAGE_PIXELS = self._max_pixels

    def read(self, data: bytes) -> ProcessedImage:
        image = self.process(self._decode(data))
        if (grid := self._tower.grid(image.sizes)) and (count := grid[0] * grid[1]) > self._max_tokens:
            raise ValidationError(
                f"it must have at most {self._max_tokens} tokens ({self._tokens_flag}), and has {count}"
            )
        return image

    def process(self, image: PIL.Image.Image) -> ProcessedImage:
        # An image one or three pixels high would pass for one with its channels first.
        options = {"return_tensors": "pt", "add_special_tokens": False, "input_data_format": "channels_last"}
        try:
            processed = self._processor(text=[self._marker], images=[[image]], **options)
        except Exception as error:
            raise ValidationError(f"the model's processor cannot read it ({type(error).__name__})") from None
        token_ids, (tiles, sizes) = processed["input_ids"][0].tolist(), self._tower.tiles_and_sizes(processed)
        grid = self._tower.grid(sizes)
        if grid and grid[0] * grid[1] != token_ids.count(self._marker_id):
            raise ValidationError(
                "the model's processor and its config.json disagree on the number of tokens"
            )
        if self._is_framed:
            token_ids = [token_id for token_id in token_ids if token_id == self._marker_id]
        columns = grid[1] if grid and self._has_grid_positions else 0
        return ProcessedImage(ImageTokens(tuple(token_ids), columns), tiles, sizes, {})

    def _decode(self, data: bytes) -> PIL.Image.Image:
        too_large = ValidationError(f"it must have at most {self._max_pixels} pixels (--max-image-pixels)")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
                if image.width * image.height > self._max_pixels:
                    raise too_large
                if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
                    raise ValidationError(f"one side must be at most {MAX_ASPECT_RATIO} times the other")
                if image.info.get("default_image"):  # an animated PNG's stand-in, which viewers never show
                    image.seek(1)
                return to_upright_rgb(image)
        except ValidationError:
            raise
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except Exception:  # a decoder can raise anything
            raise ValidationError(f"it must be a whole file in one of {', '.join(_FORMATS)}") from None
