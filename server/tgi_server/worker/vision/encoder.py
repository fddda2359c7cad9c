"""Runs the vision encoder, and writes its output where a step reads its image embeddings.

The encoder's buckets are one tile, or a few sizes of a whole image. Its features are arranged on the host
and reach a step in a fixed buffer, so images of any size run in the text model's own buckets.
"""

import math
import time
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from tgi_server.engine.step import ImagePart, Step
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.parallel.partition import RankPartition
from tgi_server.model.vision.loading import load_vision_tower
from tgi_server.model.vision.towers import NEWLINE
from tgi_server.protocol.errors import StartupError, ValidationError
from tgi_server.worker.state import overwrite
from tgi_server.worker.vision.cache import ImageCache, ImageKey
from tgi_server.worker.vision.preprocessing import ImagePreprocessor, ProcessedImage

# While streams wait, a step encodes the tiles that fit in this time, and at least one.
_BUDGET_SECONDS = 0.1
_BLANK_PIXELS = 64  # along a side of the image that is tried at the start


class VisionEncoder:
    """Encodes each tile when a step first needs it. On the first rank it is also the `EncoderBudget`."""

    def __init__(self, engine_config: EngineConfig, image_embeddings: Tensor) -> None:
        device, plan = engine_config.device, engine_config.plan
        spec = plan.model.vision
        assert spec is not None
        self._model = load_vision_tower(engine_config)
        preprocessor = ImagePreprocessor(engine_config, self._model)
        self.images = ImageCache(preprocessor.read)
        self._patches_per_token = spec.patches_per_token
        self._buckets = spec.buckets(plan.limits.max_input_tokens)
        self._device = device
        self._embeddings = image_embeddings
        self._encode = device.capture(device.compile(self._encode_tile), "prefill")
        self._write = device.capture(device.compile(self._write_rows), "sample")
        self._tile_seconds = math.inf  # the last time that was measured
        self._max_tiles = math.inf
        self._reserved_tiles: set[tuple[int, int]] = set()  # (image, tile), in the step being scheduled
        # Both regions run once now, so that whatever they compile is not left to a request.
        if side := spec.tile_pixels:
            self._rows_per_tile = len(
                self._run_encoder(self._model.prepare(torch.zeros(1, 3, side, side), None))
            )
        else:
            self._rows_per_tile = self._buckets[-1]
            blank = self._prepare(preprocessor.process(PIL.Image.new("RGB", (_BLANK_PIXELS,) * 2)), 0)
            # The host compiles nothing, and would take minutes over the largest image.
            for tokens in self._buckets[: 1 if device.spec.computes_on_host else None]:
                self._run_encoder(blank.new_zeros(tokens * spec.patches_per_token, blank.shape[1]))
        self._upload(np.zeros(image_embeddings.shape, np.float32))

    def start_step(self, *, has_streams: bool) -> None:
        self._max_tiles = max(1, _BUDGET_SECONDS // self._tile_seconds) if has_streams else math.inf
        self._reserved_tiles.clear()
        self.images.release()

    def reserve(self, part: ImagePart) -> int:
        decoding = self.images.hold(ImageKey(part.data, part.tenant))
        if not decoding.done():
            return 0
        if decoding.exception() is not None:
            return len(part.offsets)  # the step then fails its request
        image = decoding.result()
        for count, row in enumerate(self._feature_rows(image, part)):
            if row != NEWLINE and (tile := row // self._rows_per_tile) not in image.features:
                self._reserved_tiles.add((id(image), tile))
                if len(self._reserved_tiles) > self._max_tiles:
                    return count
        return len(part.offsets)

    def write_embeddings(self, step: Step) -> None:
        """Puts the embeddings of the step's image tokens in their rows of the buffer."""
        if any(chunk.images for chunk in step.chunks):
            embeddings = np.zeros(self._embeddings.shape, np.float32)
            for chunk, first_row in zip(step.chunks, step.first_rows(), strict=True):
                for part in chunk.images:
                    embeddings[first_row + np.array(part.offsets)] = self._embeddings_of(part)
            self._upload(embeddings)

    def _upload(self, embeddings: Any) -> None:
        with torch.inference_mode():
            self._write(self._device.upload(embeddings))

    def _embeddings_of(self, part: ImagePart) -> list[Any]:
        image = self.images.read(ImageKey(part.data, part.tenant))
        return [
            np.asarray(self._model.newline())
            if row == NEWLINE
            else self._features(image, row // self._rows_per_tile)[row % self._rows_per_tile]
            for row in self._feature_rows(image, part)
        ]

    def _feature_rows(self, image: ProcessedImage, part: ImagePart) -> list[int]:
        """Returns, for each token of the part, its row among the features of all the image's tiles."""
        rows = torch.arange(len(image.tiles) * self._rows_per_tile).view(len(image.tiles), -1)
        return self._model.arrange(rows, image.sizes)[part.first :][: len(part.offsets)].tolist()

    def _features(self, image: ProcessedImage, tile: int) -> Any:
        if tile not in image.features:
            started = time.perf_counter()
            image.features[tile] = self._run_encoder(self._padded(self._prepare(image, tile)))
            self._tile_seconds = time.perf_counter() - started
        return image.features[tile]

    def _prepare(self, image: ProcessedImage, tile: int) -> Tensor:
        return self._model.prepare(image.tiles[tile][None].float(), image.sizes)

    def _padded(self, prepared: Tensor) -> Tensor:
        """Pads a whole image's patches to their bucket."""
        if not self._buckets:
            return prepared
        sizes = (tokens * self._patches_per_token for tokens in self._buckets)
        missing = next(size for size in sizes if size >= len(prepared)) - len(prepared)
        return torch.nn.functional.pad(prepared, (0, 0, 0, missing))

    def _run_encoder(self, prepared: Tensor) -> Any:
        with torch.inference_mode():
            features = self._encode(self._device.upload(prepared.contiguous().numpy()))
        return features.cpu().numpy().copy()

    def _encode_tile(self, prepared: Tensor) -> Tensor:
        return self._model.encode(prepared, self._embeddings.dtype).float()

    def _write_rows(self, embeddings: Tensor) -> Tensor:
        overwrite(self._embeddings, embeddings.to(self._embeddings.dtype))
        return embeddings[0] + 0  # a graph needs an output


def open_vision_encoder(
    engine_config: EngineConfig, image_embeddings: Tensor, partition: RankPartition
) -> VisionEncoder | None:
    """Returns None, and notes the cause, if the model's images are optional and cannot be served."""
    _, checkpoint, structure, _, plan = engine_config
    assert plan.model.vision is not None
    assert checkpoint.tower is not None
    layers = plan.model.vision.deepstack_layers
    if layers and not partition.holds(f"{structure.layers_name}.{layers - 1}"):
        checkpoint.refuse_images(f"they feed {layers} layers, and the first pipeline stage has fewer")
        return None
    try:
        return VisionEncoder(engine_config, image_embeddings)
    except (StartupError, ValidationError) as error:
        if not checkpoint.tower.is_optional:
            raise
        checkpoint.refuse_images(f"the vision encoder cannot be used ({str(error).rstrip('.')})")
        return None
