"""Turns an image file into tiles and token ids, with the model's own processor."""

import io
import warnings
from typing import Any, NamedTuple

import PIL.Image
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.protocol.errors import ValidationError
from tgi_server.utils.pixels import to_upright_rgb

# Pillow reads dozens more, some through other programs. It has AVIF from release 11.3.
PIL.Image.init()
_FORMATS = tuple(
    name for name in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF") if name in PIL.Image.OPEN
)
_MAX_ASPECT_RATIO = 200


class ProcessedImage(NamedTuple):
    token_ids: list[int]  # what stands for it in a prompt, the frame around its own tokens included
    tiles: Tensor  # [tiles, channels, side, side]
    sizes: Tensor | None  # the processor's `image_sizes`
    features: dict[int, Any]  # by tile, for those that the vision encoder has encoded

    @property
    def nbytes(self) -> int:
        return self.tiles.nbytes + sum(rows.nbytes for rows in list(self.features.values()))


class ImagePreprocessor:
    def __init__(self, processor: Any, marker: str, config: Config) -> None:
        self._processor = processor
        self._marker = marker
        self._max_pixels = config.multimodal.max_image_pixels
        # Pillow's own limit is process-wide, so it is raised only if the user has asked for more.
        if PIL.Image.MAX_IMAGE_PIXELS is not None and self._max_pixels > PIL.Image.MAX_IMAGE_PIXELS:
            PIL.Image.MAX_IMAGE_PIXELS = self._max_pixels

    def read(self, data: bytes) -> ProcessedImage:
        image = self._decode(data)
        # An image one or three pixels high would pass for one with its channels first.
        options = {"return_tensors": "pt", "add_special_tokens": False, "input_data_format": "channels_last"}
        try:
            processed = self._processor(text=[self._marker], images=[[image]], **options)
        except Exception as error:
            raise ValidationError(f"the model's processor cannot read it ({type(error).__name__})") from None
        token_ids, tiles = processed["input_ids"][0].tolist(), processed["pixel_values"][0]
        return ProcessedImage(token_ids, tiles, processed.get("image_sizes"), {})

    def _decode(self, data: bytes) -> PIL.Image.Image:
        too_large = ValidationError(f"it must have at most {self._max_pixels} pixels (--max-image-pixels)")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
                if image.width * image.height > self._max_pixels:
                    raise too_large
                if max(image.size) > _MAX_ASPECT_RATIO * min(image.size):
                    raise ValidationError(f"one side must be at most {_MAX_ASPECT_RATIO} times the other")
                if image.info.get("default_image"):  # an animated PNG's stand-in, which viewers never show
                    image.seek(1)
                return to_upright_rgb(image)
        except ValidationError:
            raise
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except Exception:  # a decoder can raise anything
            raise ValidationError(f"it must be a whole file in one of {', '.join(_FORMATS)}") from None
