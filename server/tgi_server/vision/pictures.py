"""From an image's file to its tiles and its tokens, by the model's own processor."""

import functools
import io
import threading
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import PIL.Image
import PIL.ImageOps
from msgspec import msgpack
from torch import Tensor

from tgi_protocol.config import Config
from tgi_protocol.errors import ValidationError
from tgi_protocol.messages import READ_IMAGE
from tgi_server.engine.plugin import Plugin, RemoteCalls

# Pillow reads dozens more, some through other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_MOST_ASPECT = 200
_KEPT = 8


class Picture(NamedTuple):
    token_ids: list[int]  # what stands for it in a prompt, the frame around its own tokens included
    tiles: Tensor  # [tiles, channels, side, side]
    processed: Mapping[str, Tensor]


class PictureReader(Plugin):
    def __init__(self, processor: Any, marker: str, config: Config) -> None:
        self._processor = processor
        self._marker = marker
        self._most_pixels = config.max_image_pixels
        self._one_at_a_time = threading.Lock()
        # A request's images are read when it is checked, and again for each step that has a part of them.
        self.read = functools.lru_cache(_KEPT)(self._read)
        PIL.Image.MAX_IMAGE_PIXELS = max(PIL.Image.MAX_IMAGE_PIXELS or 0, self._most_pixels)

    def remote_calls(self) -> RemoteCalls:
        return {READ_IMAGE: lambda data: msgpack.encode(self.read(data).token_ids)}

    def _read(self, data: bytes) -> Picture:
        with self._one_at_a_time:
            image = self._decode(data)
            # A picture one or three pixels high would pass for one with its channels first.
            options = {
                "return_tensors": "pt",
                "add_special_tokens": False,
                "input_data_format": "channels_last",
            }
            try:
                processed = self._processor(text=[self._marker], images=[[image]], **options)
            except Exception as error:
                raise ValidationError(
                    f"the model's processor cannot read it ({type(error).__name__})"
                ) from None
        return Picture(processed["input_ids"][0].tolist(), processed["pixel_values"][0], processed)

    def _decode(self, data: bytes) -> PIL.Image.Image:
        too_large = ValidationError(f"it must have at most {self._most_pixels} pixels (--max-image-pixels)")
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
                if image.width * image.height > self._most_pixels:
                    raise too_large
                if max(image.size) > _MOST_ASPECT * min(image.size):
                    raise ValidationError(f"one side must be at most {_MOST_ASPECT} times the other")
                return (PIL.ImageOps.exif_transpose(image) or image).convert("RGB")
        except ValidationError:
            raise
        except PIL.Image.DecompressionBombError:
            raise too_large from None
        except Exception:  # a decoder can raise anything
            raise ValidationError(f"it must be a whole file in one of {', '.join(_FORMATS)}") from None
