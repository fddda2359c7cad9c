"""Reads a checkpoint's tensors by the model's parameter names."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any
from zlib import crc32

import torch
from torch import Tensor, nn

from tgi_patches.stacked_experts import Expert
from tgi_server.layers.quantization.rounding import random_codes
from tgi_server.layers.quantization.weight import QuantizedWeight
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.key_conversion import ConvertedNames
from tgi_server.model.lora.peft_format import LoRAAdapter
from tgi_server.model.partition import WHOLE, ModelPartition, TensorSlice
from tgi_server.planner.specs import WeightFormat
from tgi_server.protocol.errors import StartupError

# A prefix in the model, and one that a checkpoint may use instead. Most are for vision-language models.
_PREFIX_ALIASES = (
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
_SPELLINGS = (("", ""), ("LayerNorm.weight", "LayerNorm.gamma"), ("LayerNorm.bias", "LayerNorm.beta"))
_RANDOM_STD = 0.02


class WeightSource:
    """Supplies each parameter of a model from a checkpoint, in the served dtype.

    It finds the name that the tensor is stored under, checks its shape, reads only this rank's slice, and
    merges the LoRA adapter `merge` into it. Without a reader, the weights are random, or have no
    data if `device` is the meta device.
    """

    def __init__(
        self,
        model: Any,
        reader: WeightReader | None,
        dtype: torch.dtype,
        partition: ModelPartition = WHOLE,
        merge: LoRAAdapter | None = None,
        device: torch.device | None = None,
    ) -> None:
        self._random_on = "meta" if device is not None and device.type == "meta" else "cpu"
        self._reader = reader
        self._dtype = dtype
        self._partition = partition
        self._lora_to_merge = merge
        # A bare base model has no prefix, and it may be the checkpoint or the served model.
        prefix = f"{model.base_model_prefix}."
        self._prefixes = (
            ("", ""),
            ("", prefix) if model.base_model is model else (prefix, ""),
            *_PREFIX_ALIASES,
        )
        self._converted = ConvertedNames(model, reader)
        # By an expert's parameter: the stock module's name, and the place in its stacked tensors.
        self._stacked_parts = {
            f"{module_name}.{name}": (module_name.rpartition(".")[0], part)
            for module_name, module in model.named_modules()
            if isinstance(module, Expert)
            for name, part in module.stacked_parts.items()
        }
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._tied_names = defaultdict(list)
        for name, parameter in self._parameters.items():
            self._tied_names[id(parameter)].append(name)
        for name, parameter in self._parameters.items() if self._converted.computed else ():
            stacked = self._stacked_parts.get(name)
            shape = stacked[1].stack_shape if stacked else tuple(parameter.shape)
            self._converted.shapes[self._whole_key(name) or name] = shape

    def is_unloaded(self, parameter: nn.Parameter) -> bool:
        """Returns whether the parameter is still a placeholder that has not been loaded."""
        return id(parameter) in self._tied_names

    def stored_name(self, name: str) -> str | None:
        """Returns the checkpoint's name for a tensor, or None if it is not stored as a tensor of its own."""
        for key in self._keys(name):
            if key in self._converted.computed:
                return None
            if stored := self._renamed(key):
                return stored
        if name not in self._stacked_parts:
            return None
        listed, (module, part) = self._converted.listed, self._stacked_parts[name]
        stacks = (listed[key] for key in self._keys(f"{module}.{part.stack}") if key in listed)
        return next(stacks, {}).get((part.expert, part.part))

    def converted_name(self, stored: str) -> str:
        """Returns the name under which transformers loads a stored tensor."""
        return self._converted.names.get(stored, stored)

    def sources(self, name: str) -> list[str]:
        """Returns the stored tensors that a tensor is read or computed from, or none if it is missing."""
        if stored := self.stored_name(name):
            return [stored]
        if (key := self._whole_key(name)) is None:
            return []
        computation = self._converted.computed.get(key)
        return list(computation.sources) if computation else [self._renamed(key) or key]

    def _keys(self, name: str) -> Iterator[str]:
        """Yields the names that a tensor may have in a checkpoint. A tied weight has several."""
        tied = self._tied_names[id(self._parameters[name])] if name in self._parameters else []
        return (
            stored_prefix + spelled.removeprefix(model_prefix)
            for alias in (name, *tied)
            for spelled in dict.fromkeys(alias.replace(*spelling) for spelling in _SPELLINGS)
            for model_prefix, stored_prefix in self._prefixes
            if spelled.startswith(model_prefix)
        )

    def _renamed(self, key: str) -> str | None:
        return self._converted.renamed.get(key) or (key if self._reader and key in self._reader else None)

    def _whole_key(self, name: str) -> str | None:
        """Returns the converted name of a tensor, or for an expert's that of the stacked tensor."""
        if name in self._stacked_parts:
            module, part = self._stacked_parts[name]
            name = f"{module}.{part.stack}"
        return next(
            (key for key in self._keys(name) if key in self._converted.computed or self._renamed(key)), None
        )

    def read(self, name: str, *, transpose: bool = False) -> Tensor:
        """Returns this rank's slice of a parameter.

        `transpose` is for a layer that stores [inputs, outputs]: the result is then [outputs, inputs].
        """
        shape, tensor_slice = tuple(self._parameters[name].shape), self._partition.tensor_slice(name)
        if self._reader is None:
            tensor = _random_weight(name, shape[::-1] if transpose else shape, self._random_on)
            return (tensor if tensor_slice is None else tensor_slice.take(tensor, tensor_slice.axis)).to(
                self._dtype
            )
        if (stored := self.stored_name(name)) is not None:
            tensor = self._read_stored(self._reader, stored, shape, tensor_slice, transpose)
        else:
            tensor = self._read_converted(self._reader, name, shape)
            tensor = tensor.T if transpose else tensor
            tensor = tensor if tensor_slice is None else tensor_slice.take(tensor, tensor_slice.axis)
        if not tensor.is_floating_point() or tensor.element_size() == 1:
            raise StartupError(
                f"{self.sources(name)[0]} is quantized, and config.json does not say how: use the original."
            )
        if self._lora_to_merge is not None:
            tensor = _merge_lora(self._lora_to_merge, name, tensor, tensor_slice)
        return tensor.to(self._dtype)

    def read_codes(
        self, name: str, weight_format: WeightFormat, *, transpose: bool
    ) -> QuantizedWeight | None:
        """Returns this rank's slice of a linear layer's weight, or None if it is not in this format."""
        shape = tuple(self._parameters[name].shape)[:: -1 if transpose else 1]
        if self._reader is None:
            weight: QuantizedWeight | None = random_codes(
                weight_format, shape, _seeded(name), self._random_on
            )
        elif (stored := self.stored_name(name)) is not None:
            if (weight := self._reader.read_codes(stored, None, transpose)) is not None:
                _check_shape(stored, weight.shape, shape)
        else:
            weight = self._read_stacked_codes(self._reader, name)
        if weight is None or weight.element != weight_format.element:
            return None
        if (tensor_slice := self._partition.tensor_slice(name)) is None:
            return weight
        if tensor_slice.axis == 0:
            return weight.select_outputs(partial(tensor_slice.take, axis=0))
        return weight.select_inputs(tensor_slice.take(torch.arange(shape[1]), 0))

    def _read_stacked_codes(self, reader: WeightReader, name: str) -> QuantizedWeight | None:
        if name not in self._stacked_parts or (key := self._whole_key(name)) is None:
            return None
        part, stored = self._stacked_parts[name][1], self.sources(name)[0]
        experts, rows, columns = part.stack_shape
        is_computed = key in self._converted.computed
        if is_computed and not (self._converted.only_transposes(key) and rows != columns):
            return None
        # The rule leaves a tensor that has the model's shape as it is.
        is_swapped = is_computed and reader.shape(stored) == (experts, columns, rows)
        if not is_swapped:
            _check_shape(stored, reader.shape(stored), part.stack_shape)
        weight = reader.read_codes(stored, part.expert, part.is_transposed ^ is_swapped)
        return None if weight is None else weight.select_outputs(part._replace(is_transposed=False).of)

    @staticmethod
    def _read_stored(
        reader: WeightReader,
        stored: str,
        shape: tuple[int, ...],
        tensor_slice: TensorSlice | None,
        transpose: bool,
    ) -> Tensor:
        if transpose and reader.is_packed(stored):
            shape, transpose = shape[::-1], False
        _check_shape(stored, reader.shape(stored), shape)
        if tensor_slice is None:
            tensor = reader.read(stored)
        else:
            axis = tensor_slice.axis ^ transpose
            indices = ((*[slice(None)] * axis, slice(span.start, span.stop)) for span in tensor_slice.spans)
            tensor = concatenate([reader.read(stored, index) for index in indices], axis)
        return tensor.T if transpose else tensor

    def _read_converted(self, reader: WeightReader, name: str, shape: tuple[int, ...]) -> Tensor:
        """Returns a tensor that transformers computes from stored ones, or that is part of a stacked one."""
        if (key := self._whole_key(name)) is None:
            raise StartupError(f"The weights lack {name}: they do not belong with this config.json.")
        part = self._stacked_parts[name][1] if name in self._stacked_parts else None
        shape, stored = part.stack_shape if part else shape, self.sources(name)[0]
        if key in self._converted.computed:
            whole = self._converted.compute(key)
            _check_shape(stored, tuple(whole.shape), shape)
            return part.of(whole[part.expert]) if part else whole
        assert part is not None
        _check_shape(stored, reader.shape(stored), shape)
        return part.of(reader.read(stored, (slice(part.expert, part.expert + 1),))[0])

    def read_buffer(self, name: str, computed: Tensor) -> Tensor:
        """Returns a persistent buffer, such as a router's bias, or `computed` if the checkpoint lacks it."""
        if self._reader is None or not self.sources(name):
            return computed
        stored = self.stored_name(name)
        tensor = (
            self._reader.read(stored) if stored else self._read_converted(self._reader, name, computed.shape)
        )
        return tensor.to(computed.dtype, copy=True)


def _check_shape(stored: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if found != wanted:
        raise StartupError(
            f"{stored} is {found} in the weights, but config.json makes it {wanted}: "
            "they do not belong together."
        )


def concatenate(tensors: list[Tensor], axis: int = 0) -> Tensor:
    """Concatenates the tensors, without copying if there is only one."""
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


def _merge_lora(lora: LoRAAdapter, name: str, weight: Tensor, tensor_slice: TensorSlice | None) -> Tensor:
    """Adds the adapter's update to `weight`, which is this rank's slice of the parameter `name`."""
    if (
        not name.endswith(".weight")
        or (lora_weights := lora.layers.get(name.removesuffix(".weight"))) is None
    ):
        return weight
    by_axis = [lora_weights.lora_b, lora_weights.lora_a]
    if tensor_slice is not None:
        by_axis[tensor_slice.axis] = tensor_slice.take(by_axis[tensor_slice.axis], tensor_slice.axis)
    return weight.float().addmm(*by_axis, alpha=lora_weights.scale)


def _seeded(name: str) -> torch.Generator:
    return torch.Generator().manual_seed(crc32(name.encode()))


def _random_weight(name: str, shape: tuple[int, ...], device: str) -> Tensor:
    """Returns the same values on every rank. Norm weights are near 1, so activations keep their scale."""
    noise = torch.randn(shape, generator=_seeded(name), device=device)
    return noise.mul_(_RANDOM_STD).add_(len(shape) == 1 and name.endswith("weight"))
