"""Lays images' features over the embeddings of their tokens.

The tower has one shape, a tile. Features are arranged on the host, and reach a step in a fixed buffer, so
images of any size run on the text model's own shapes.
"""

import functools
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from tgi_server.devices.base import Device
from tgi_server.engine.step import ImagePart, Runner, RunnerWrapper, Step
from tgi_server.model.state import overwrite
from tgi_server.plan.planner import Plan
from tgi_server.vision.families import NEWLINE, Tower
from tgi_server.vision.pictures import PictureReader

_KEPT_TILES = 32  # a tile's rows are seldom all in one step


class VisionRunner(RunnerWrapper):
    def __init__(
        self,
        runner: Runner,
        table: nn.Module,
        tower: Tower,
        reader: PictureReader,
        plan: Plan,
        device: Device,
    ) -> None:
        super().__init__(runner)
        assert plan.model.vision is not None
        self._tower = tower
        self._reader = reader
        self._device = device
        self._dtype = getattr(torch, plan.device.activation_dtype)
        # The last column is 1 for a token that belongs to an image.
        size = plan.buckets.most_tokens, plan.model.hidden_size + 1
        self._overlay = torch.zeros(size, dtype=self._dtype, device=device.torch_device)
        self._has_images = False
        self._encode = device.capture(device.compile(self._encode_tile), "prefill")
        self._write = device.capture(device.compile(self._write_overlay), "sample")
        self._features = functools.lru_cache(_KEPT_TILES)(self._features_of)
        table.register_forward_hook(self._lay_over)
        # Once now, so that whatever these compile is not left to a request.
        side = plan.model.vision.tile_pixels
        self._tile_rows = len(self._run_tower(torch.zeros(3, side, side)))
        self._fill(())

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
        _, tiles, processed = self._reader.read(part.data)
        numbers = torch.arange(len(tiles) * self._tile_rows).view(len(tiles), -1)
        wanted = self._tower.arrange(numbers, processed)[part.first :][: len(part.offsets)].tolist()
        return [
            np.asarray(self._tower.newline())
            if number == NEWLINE
            else self._features(part.data, number // self._tile_rows)[number % self._tile_rows]
            for number in wanted
        ]

    def _features_of(self, data: bytes, tile: int) -> Any:
        return self._run_tower(self._reader.read(data).tiles[tile])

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
