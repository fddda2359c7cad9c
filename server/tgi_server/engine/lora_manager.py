"""The engine's adapters. All wait in host memory, and those that requests need are given slots."""

from collections import OrderedDict
from collections.abc import Callable

from msgspec import msgpack

from tgi_server.engine.plugin import Plugin, RemoteCalls
from tgi_server.engine.scheduler import Scheduler
from tgi_server.executor.rank_rpc import Ranks
from tgi_server.model.lora.peft_format import Lora
from tgi_server.planner.specs import LoRASpec
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.messages import Request


class LoRAManager(Plugin):
    def __init__(
        self, scheduler: Scheduler, ranks: Ranks, room: LoRASpec, read: Callable[[AdapterFiles], Lora]
    ) -> None:
        self._scheduler = scheduler
        self._ranks = ranks
        self._room = room
        self._read = read
        self._files: dict[str, AdapterFiles] = {}
        self._slots: OrderedDict[str, int] = OrderedDict()  # the least recently used first
        scheduler.prepare = self._give_slot

    def remote_calls(self) -> RemoteCalls:
        return {"add adapter": self._add_encoded, "get adapter": self._get, "drop adapter": self._drop}

    def add(self, files: AdapterFiles) -> str:
        """Returns its version."""
        if (rank := self._read(files).rank) > self._room.rank:
            raise ValidationError(f"its rank is {rank}, and --max-lora-rank is {self._room.rank}")
        self._files[version := files.version()] = files
        return version

    def check(self, request: Request) -> None:
        if request.adapter and request.adapter not in self._files:
            raise ValidationError("Its adapter could not be loaded again after the engine's restart.")

    def _give_slot(self, request: Request) -> bool:
        """If none is free, it and all behind it wait, so that no adapter starves."""
        version = request.adapter
        if version and version not in self._slots:
            slot = len(self._slots)
            if slot == self._room.slots:
                in_use = {sequence.request.adapter for sequence in self._scheduler.running.values()}
                if (idle := next((other for other in self._slots if other not in in_use), None)) is None:
                    return False
                slot = self._slots.pop(idle)
            self._ranks.call("fill slot", msgpack.encode((slot, version, self._files[version])))
            self._slots[version] = slot
        if version:
            self._slots.move_to_end(version)
        return True

    def _add_encoded(self, argument: bytes) -> bytes:
        return self.add(msgpack.decode(argument, type=AdapterFiles)).encode()

    def _get(self, version: bytes) -> bytes:
        if (files := self._files.get(version.decode())) is None:
            raise ValidationError("the engine no longer has it")
        return msgpack.encode(files)

    def _drop(self, version: bytes) -> bytes:
        """The router's cancellations may still be on their way."""
        self.between_steps(lambda: self._forget(version.decode()))
        return b""

    def _forget(self, version: str) -> None:
        for sequence in (*self._scheduler.running.values(), *self._scheduler.waiting):
            if sequence.request.adapter == version:
                self._scheduler.cancel(sequence.request.id)
        self._files.pop(version, None)
