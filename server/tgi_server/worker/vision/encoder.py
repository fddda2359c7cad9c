"""Lays images' features over the embeddings of their tokens.

The tower has one shape, a tile. Features are arranged on the host, and reach a step in a fixed buffer, so
images of any size run on the text model's own shapes.
"""

import math
import time
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tgi_server.engine.step import ImagePart, Runner, RunnerWrapper, Step
from tgi_server.model.vision.families import NEWLINE, Tower
from tgi_server.planner.planner import Plan
from tgi_server.platforms.interface import Device
from tgi_server.worker.state import overwrite
from tgi_server.worker.vision.cache import ImageCache
from tgi_server.worker.vision.preprocessing import ProcessedImage

# While streams wait, a step encodes the tiles that fit in this time, and at least one.
_TOWER_SECONDS = 0.1


class VisionRunner(RunnerWrapper):
    """It is the scheduler's `ImagePacing` too."""

    def __init__(
        self,
        runner: Runner,
        table: nn.Module,
        tower: Tower,
        pictures: ImageCache,
        plan: Plan,
        device: Device,
    ) -> None:
        super().__init__(runner)
        assert plan.model.vision is not None
        self._tower = tower
        self._pictures = pictures
        self._device = device
        self._dtype = getattr(torch, plan.device.activation_dtype)
        # The last column is 1 for a token that belongs to an image.
        size = plan.buckets.max_tokens, plan.model.hidden_size + 1
        self._overlay = torch.zeros(size, dtype=self._dtype, device=device.torch_device)
        self._has_images = False
        self._encode = device.capture(device.compile(self._encode_tile), "prefill")
        self._write = device.capture(device.compile(self._write_overlay), "sample")
        self._tile_seconds = math.inf  # the last that was measured
        self._most_tiles = math.inf
        self._new_tiles: set[tuple[int, int]] = set()  # of the step being scheduled, by picture
        table.register_forward_hook(self._lay_over)
        # Once now, so that whatever these compile is not left to a request.
        side = plan.model.vision.tile_pixels
        self._tile_rows = len(self._run_tower(torch.zeros(3, side, side)))
        self._fill(())

    def start_step(self, *, has_streams: bool) -> None:
        self._most_tiles = max(1, _TOWER_SECONDS // self._tile_seconds) if has_streams else math.inf
        self._new_tiles.clear()
        self._pictures.release()

    def take(self, part: ImagePart) -> int:
        reading = self._pictures.hold(part.data)
        if not reading.done():
            return 0
        if reading.exception() is not None:
            return len(part.offsets)  # the step then fails its request
        picture = reading.result()
        for count, number in enumerate(self._row_numbers(picture, part)):
            if number != NEWLINE and (tile := number // self._tile_rows) not in picture.features:
                self._new_tiles.add((id(picture), tile))
                if len(self._new_tiles) > self._most_tiles:
                    return count
        return len(part.offsets)

    def submit(self, step: Step) -> Any:
        has_images = any(chunk.images for chunk in step.chunks)
        if has_images or self._has_images:
            self._has_images = True  # should filling fail
            self._fill(step.chunks)
            self._has_images = has_images
        return super().submit(step)

    def _fill(self, chunks: Any) -> None:
        overlay = np.zeros(self._overlay.shape, np.float32)
        firsts = accumulate((len(chunk.token_ids) for chunk in chunks), initial=0)
        for chunk, first in zip(chunks, firsts, strict=False):
            for part in chunk.images:
                places = first + np.array(part.offsets)
                overlay[places, :-1], overlay[places, -1] = self._rows_of(part), 1
        with torch.inference_mode():
            self._write(self._device.upload(overlay))

    def _rows_of(self, part: ImagePart) -> list[Any]:
        picture = self._pictures.read(part.data)
        return [
            np.asarray(self._tower.newline())
            if number == NEWLINE
            else self._features(picture, number // self._tile_rows)[number % self._tile_rows]
            for number in self._row_numbers(picture, part)
        ]

    def _row_numbers(self, picture: ProcessedImage, part: ImagePart) -> list[int]:
        numbers = torch.arange(len(picture.tiles) * self._tile_rows).view(len(picture.tiles), -1)
        return self._tower.arrange(numbers, picture.sizes)[part.first :][: len(part.offsets)].tolist()

    def _features(self, picture: ProcessedImage, tile: int) -> Any:
        if tile not in picture.features:
            started = time.perf_counter()
            picture.features[tile] = self._run_tower(picture.tiles[tile])
            self._tile_seconds = time.perf_counter() - started
        return picture.features[tile]

    def _run_tower(self, tile: Tensor) -> Any:
        prepared = self._tower.prepare(tile[None].float()).contiguous().numpy()
        with torch.inference_mode():
            features = self._encode(self._device.upload(prepared))
        return features.cpu().numpy().copy()

    def _encode_tile(self, prepared: Tensor) -> Tensor:
        return self._tower.encode(prepared.to(self._dtype)).float()

    def _write_overlay(self, overlay: Tensor) -> Tensor:
        overwrite(self._overlay, overlay.to(self._dtype))
        return overlay[0] + 0  # a graph needs an output

    def _lay_over(self, table: nn.Module, arguments: Any, embedded: Tensor) -> Tensor:
        overlay = self._overlay[: embedded.shape[-2]]
        return torch.where(overlay[:, -1:] > 0, overlay[:, :-1], embedded)
