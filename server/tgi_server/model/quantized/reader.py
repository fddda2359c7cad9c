"""A quantized checkpoint, read as if it held the weights that its codes stand for."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from tgi_server.model.files.repository import first_line
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.quantized import layouts
from tgi_server.model.quantized.schemes import Scheme
from tgi_server.protocol.errors import StartupError


class DequantizingReader(WeightReader):
    def __init__(self, files: list[Path], scheme: Scheme) -> None:
        super().__init__([])  # every name is looked up in the next
        self._stored = WeightReader(files)
        self._scheme = scheme
        self._last: dict[str, Tensor] = {}
        parts = defaultdict(list)
        for name in self._stored:
            layer, _, part = name.rpartition(".")
            parts[f"{layer}.weight"].append(part)
        # For each quantized weight, the stored parts that make it. Any other part is listed as it is.
        used = {weight: layouts.used_parts(scheme.method, own) for weight, own in parts.items()}
        self._parts = {weight: own for weight, own in used.items() if own}
        for weight, own in self._parts.items():
            if weight in self._stored and "weight" not in own:
                raise StartupError(
                    f"{weight} is stored both plain and in {scheme.method}, so it is not known which is "
                    "meant: quantize the model again."
                )

    def __contains__(self, name: str) -> bool:
        return name in self._parts or name in self._stored

    def __iter__(self) -> Iterator[str]:
        yield from self._parts
        for name in self._stored:
            layer, _, part = name.rpartition(".")
            if part not in self._parts.get(f"{layer}.weight", ()):
                yield name

    def is_packed(self, name: str) -> bool:
        return "qweight" in self._parts.get(name, ())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._weight(name).shape) if name in self._parts else self._stored.shape(name)

    def read(self, name: str, index: tuple[slice, ...] = (slice(None),)) -> Tensor:
        return self._weight(name)[index] if name in self._parts else self._stored.read(name, index)

    def _weight(self, name: str) -> Tensor:
        if name not in self._last:
            self._last.clear()
            layer = name.removesuffix(".weight")
            parts = {part: self._stored.read(f"{layer}.{part}") for part in self._parts[name]}
            try:
                self._last[name] = self._scheme.dequantize(parts)
            except (LookupError, RuntimeError, ValueError, AssertionError, ZeroDivisionError) as error:
                raise StartupError(
                    f"{layer} is not stored in {self._scheme.method} as config.json describes it "
                    f"({type(error).__name__}: {first_line(error)}): they do not belong together."
                ) from None
        return self._last[name]
