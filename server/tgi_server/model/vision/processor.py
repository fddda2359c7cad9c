"""Loads a model's processor for images alone, in a way that needs no torchvision."""

from pathlib import Path
from typing import Any

import torch
import transformers

_UNSERVED_PARTS = ("video_processor", "feature_extractor")


class _ImagesOnly(transformers.ProcessorMixin):  # type: ignore[misc]
    """Goes between a stock processor and its base class, and keeps the unserved parts from the latter."""

    @classmethod
    def get_attributes(cls) -> list[str]:
        return [part for part in super().get_attributes() if part not in _UNSERVED_PARTS]

    def __init__(self, *parts: Any, **options: Any) -> None:
        super().__init__(*parts, **{key: each for key, each in options.items() if key not in _UNSERVED_PARTS})


def without_other_media(folder: Path, full_config: Any) -> Any:
    """Returns the stock processor without its parts for videos and sound."""
    stock = transformers.PROCESSOR_MAPPING[type(full_config)]
    left_out = {part: None for part in stock.get_attributes() if part in _UNSERVED_PARTS}
    for_images: Any = type(stock.__name__, (stock, _ImagesOnly), {})
    return for_images.from_pretrained(folder, trust_remote_code=False, **left_out)


class PixtralProcessor:
    """Gives the stock image processor's result its tokens, since the stock class imports torchvision."""

    def __init__(self, folder: Path, full_config: Any) -> None:
        settings, _ = transformers.ProcessorMixin.get_processor_dict(folder)
        self.chat_template = settings.get("chat_template")
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        # The class that transformers exports at its top level asks for torchvision too.
        auto = transformers.models.auto.image_processing_auto.AutoImageProcessor
        self.image_processor = auto.from_pretrained(folder, trust_remote_code=False)
        self._token_pixels = full_config.vision_config.patch_size * full_config.spatial_merge_size
        self._image_id = full_config.image_token_id
        frame = settings.get("image_break_token", "[IMG_BREAK]"), settings.get("image_end_token", "[IMG_END]")
        vocabulary = self.tokenizer.get_added_vocab()
        if missing := [token for token in frame if token not in vocabulary]:
            raise ValueError(f"its tokenizer has no {missing[0]}")
        self._break_id, self._end_id = (vocabulary[token] for token in frame)

    def __call__(self, *, images: Any, input_data_format: str, **_text_options: Any) -> Any:
        """Processes one image, for a text that is only its marker."""
        options = {"patch_size": self._token_pixels, "input_data_format": input_data_format}
        processed = self.image_processor(images[0], return_tensors="pt", **options)
        rows, columns = (side // self._token_pixels for side in processed["pixel_values"].shape[-2:])
        lines = ([self._image_id] * columns + [self._break_id]) * rows
        return {**processed, "input_ids": torch.tensor([[*lines[:-1], self._end_id]])}
