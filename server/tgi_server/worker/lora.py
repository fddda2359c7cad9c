"""A rank's side of serving adapters: it fills slots, and tells each token which is its own."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from tgi_server.engine.step import Runner, RunnerWrapper, Step
from tgi_server.layers.lora import NO_SLOT
from tgi_server.model.lora.partition import LoRAPartition
from tgi_server.model.lora.peft_format import Factors, read_lora
from tgi_server.planner.specs import LinearSpec
from tgi_server.platforms.interface import Device
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.worker.state import overwrite


class AdapterRunner(RunnerWrapper):
    def __init__(
        self, runner: Runner, share: LoRAPartition, whole: Mapping[str, LinearSpec], device: Device
    ) -> None:
        super().__init__(runner)
        self._share = share
        self._whole = whole
        self._device = device
        self._versions: dict[int, str] = {}  # by slot
        self._slots = {"": NO_SLOT}
        self._written = np.zeros(0, np.int32)
        self._write = device.capture(device.compile(self._write_slots), "sample")
        # Once now, so that whatever these compile is not left to a request.
        self._fill(0, {})
        self.route(())

    def handlers(self) -> dict[str, Any]:
        return {"fill slot": self._load}

    def submit(self, step: Step) -> Any:
        self.route(step.chunks)
        return super().submit(step)

    @torch.inference_mode()
    def route(self, chunks: Any) -> None:
        slots = np.full(len(self._share.routing.token_slots), NO_SLOT, np.int32)
        own = np.repeat(
            [self._slots[each.adapter] for each in chunks], [len(each.token_ids) for each in chunks] or 0
        )
        slots[: len(own)] = own
        if not np.array_equal(slots, self._written):  # from one decode step to the next, it seldom differs
            self._write(self._device.upload(slots))
            self._written = slots

    def _write_slots(self, slots: Tensor) -> Tensor:
        overwrite(self._share.routing.token_slots, slots)
        return slots[0] + 0  # a graph needs an output

    def _load(self, argument: bytes) -> bytes:
        slot, version, files = msgpack.decode(argument, type=tuple[int, str, AdapterFiles])
        self._fill(slot, read_lora(files, self._whole).layers)
        self._versions[slot] = version
        self._slots = {"": NO_SLOT} | {version: slot for slot, version in self._versions.items()}
        return b""

    def _fill(self, slot: int, factors: Mapping[str, Factors]) -> None:
        """Every layer is written, with zeros if need be: nothing stays of the last, and nothing compiles."""
        for name, layer in self._share.layers.items():
            down, up = (torch.zeros(0, each.shape[-1]) for each in (layer.slots.down, layer.slots.up))
            if name in factors:
                down, up = self._own_part(name, factors[name])
            with torch.inference_mode():
                layer.slots.fill(self._device.upload(np.array([slot])), down, up)
            self._device.synchronize()

    def _own_part(self, name: str, factors: Factors) -> tuple[Tensor, Tensor]:
        by_axis = [factors.up.T * factors.scale, factors.down]
        if (cut := self._share.cut(f"{name}.weight")) is not None:
            by_axis[cut.axis] = cut.take(by_axis[cut.axis], 1)
        return by_axis[1], by_axis[0]
