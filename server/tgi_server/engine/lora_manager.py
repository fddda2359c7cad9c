"""The engine's LoRA adapters. All are kept in host memory, and those that requests need are given slots."""

from collections import OrderedDict
from collections.abc import Iterable

from tgi_server.engine.interfaces import Executor
from tgi_server.planner.specs import LoRASpec
from tgi_server.protocol.adapters import AdapterFiles
from tgi_server.protocol.errors import ValidationError


class LoRAManager:
    """Maps adapter versions to the device's slots, and evicts the least recently used."""

    def __init__(self, spec: LoRASpec, executor: Executor) -> None:
        self.files: dict[str, AdapterFiles] = {}  # by version
        self._spec = spec
        self._executor = executor
        self._slots: OrderedDict[str, int] = OrderedDict()  # the least recently used first

    def add(self, files: AdapterFiles) -> str:
        """Checks an adapter, and returns its version. It may be called from any thread."""
        if (rank := self._executor.check_adapter(files)) > self._spec.rank:
            raise ValidationError(f"its rank is {rank}, and --max-lora-rank is {self._spec.rank}")
        self.files[version := files.version()] = files
        return version

    def can_activate(self, version: str, in_use: Iterable[str]) -> bool:
        """Returns whether the adapter has a slot, or could take one that no running request uses."""
        return version in self._slots or len(set(in_use) & self._slots.keys()) < self._spec.slots

    def activate(self, version: str, in_use: Iterable[str]) -> int:
        """Loads the adapter into a slot if it has none, and returns the slot."""
        if version not in self._slots:
            if (slot := len(self._slots)) == self._spec.slots:
                busy = set(in_use)
                slot = self._slots.pop(next(other for other in self._slots if other not in busy))
            self._executor.load_adapter(slot, self.files[version])
            self._slots[version] = slot
        self._slots.move_to_end(version)
        return self._slots[version]
