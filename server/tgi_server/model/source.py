"""The checkpoint's tensors, under the model's names."""

from collections import defaultdict
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn

from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.lora.merging import merged
from tgi_server.model.lora.peft_format import Lora
from tgi_server.model.partition import WHOLE, ModelPartition
from tgi_server.protocol.errors import StartupError

# How a name starts in the model, and may start in a checkpoint: most are those of a vision model's parts.
_OTHER_STARTS = (
    ("lm_head.", "embed_out."),
    ("lm_head.", "language_model.lm_head."),
    ("model.", ""),
    ("model.", "language_model.model."),
    ("model.", "language_model."),
    ("model.", "model.language_model."),
    ("model.", "model.text_model."),
    ("model.vision_tower.", "vision_tower.vision_model."),
    ("model.vision_tower.", "model.vision_tower.vision_model."),
    ("model.vision_tower.vision_model.", "vision_tower."),
)
_OLDER_SPELLINGS = (("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))
_RANDOM_SPREAD = 0.02


class Source:
    """Without a reader, the weights are random."""

    def __init__(
        self,
        model: Any,
        reader: WeightReader | None,
        dtype: torch.dtype,
        share: ModelPartition = WHOLE,
        merge: Lora | None = None,
    ) -> None:
        self._reader = reader
        self._dtype = dtype
        self._share = share
        self._merge = merge
        # A checkpoint of the bare base model has no prefix.
        self._starts = (("", ""), (f"{model.base_model_prefix}.", ""), *_OTHER_STARTS)
        # A patch may know that checkpoints spell part of a name otherwise.
        self._spellings = (("", ""), getattr(model, "stored_spelling", ("", "")), *_OLDER_SPELLINGS)
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._tied_names = defaultdict(list)
        for name, parameter in self._parameters.items():
            self._tied_names[id(parameter)].append(name)

    def holds(self, parameter: nn.Parameter) -> bool:
        """False for one that has been loaded."""
        return id(parameter) in self._tied_names

    def stored_name(self, name: str) -> str | None:
        """A tied weight is stored once."""
        tied = self._tied_names[id(self._parameters[name])] if name in self._parameters else []
        candidates = (
            stored + spelled.removeprefix(start)
            for own in (name, *tied)
            for spelled in (own.replace(*spelling) for spelling in self._spellings)
            for start, stored in self._starts
            if spelled.startswith(start)
        )
        return next((each for each in candidates if self._reader is not None and each in self._reader), None)

    def read(self, name: str, *, transpose: bool = False) -> Tensor:
        shape, cut = tuple(self._parameters[name].shape), self._share.cut(name)
        if self._reader is None:
            tensor = _random(name, shape[::-1] if transpose else shape)
            return (tensor if cut is None else cut.take(tensor, cut.axis)).to(self._dtype)
        if (stored := self.stored_name(name)) is None:
            raise StartupError(f"The weights lack {name}: they do not belong with this config.json.")
        if transpose and self._reader.is_packed(stored):
            shape, transpose = shape[::-1], False
        if (found := self._reader.shape(stored)) != shape:
            raise StartupError(
                f"{stored} is {found} in the weights, but config.json makes it {shape}: "
                "they do not belong together."
            )
        if cut is None:
            tensor = self._reader.read(stored)
        else:
            axis = cut.axis ^ transpose
            indices = ((*[slice(None)] * axis, slice(span.start, span.stop)) for span in cut.spans)
            tensor = joined([self._reader.read(stored, index) for index in indices], axis)
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise StartupError(f"{stored} is quantized, and config.json does not say how: use the original.")
        tensor = tensor.T if transpose else tensor
        return (tensor if self._merge is None else merged(self._merge, name, tensor, cut)).to(self._dtype)

    def read_buffer(self, name: str, computed: Tensor) -> Tensor:
        """One that a model saves, such as a router's bias."""
        if self._reader is None or (stored := self.stored_name(name)) is None:
            return computed
        return self._reader.read(stored).to(computed.dtype, copy=True)


def joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


def _random(name: str, shape: tuple[int, ...]) -> Tensor:
    """The same on every rank. A norm's weights are near 1, so that the values keep their usual size."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(crc32(name.encode())))
    return noise.mul_(_RANDOM_SPREAD).add_(len(shape) == 1 and name.endswith("weight"))
