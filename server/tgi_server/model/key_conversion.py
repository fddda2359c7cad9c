"""Names a checkpoint's tensors as transformers 5 does when it loads them.

transformers 5 has renamed, joined and split the parameters of many families, and converts a checkpoint's
tensors by a table of rules. Here those rules are applied one tensor at a time, and only when it is read.
"""

import copy
import importlib.util
import re
from collections import defaultdict
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_server.model.files.weight_reader import WeightReader

# The attribute of a text model's config that names the multimodal checkpoint's type.
WRAPPER_TYPE = "wrapper_model_type"

_HAS_RULES = importlib.util.find_spec("transformers.conversion_mapping") is not None
_EXPERT_NUMBER = re.compile(r"\.experts\.(\d+)\.")
# These only stack the experts' own tensors, so each can be read as it is stored.
_STACKING = (["MergeModulelist(dim=0)"], ["MergeModulelist(dim=0)", "Concatenate(dim=1)"])
# An expert's layers are read in turn, and may come from two stacked weights and their biases.
_CACHED_RESULTS = 4


class _Computation(NamedTuple):
    converter: Any
    first_name: str  # of the converter's results
    sources: dict[str, str]  # each stored tensor, and the pattern of the converter that it matches


class ConvertedNames:
    """The converted names of a checkpoint's tensors. With transformers 4, there are none."""

    def __init__(self, model: Any, reader: WeightReader | None) -> None:
        self.names: dict[str, str] = {}  # the converted name of every stored tensor
        self.renamed: dict[str, str] = {}  # the stored name, by the converted one
        # For a stack of experts: the stored name, by the expert and the part of its outputs.
        self.listed: dict[str, dict[tuple[int, int], str]] = defaultdict(dict)
        self.computed: dict[str, _Computation] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}  # of those, as the model has them; some rules ask
        self._config, self._reader = model.config, reader
        self.compute = lru_cache(_CACHED_RESULTS)(self._compute)
        if _HAS_RULES and reader is not None:
            self._convert(model, reader)

    def _convert(self, model: Any, reader: WeightReader) -> None:
        from transformers import conversion_mapping, core_model_loading

        wrapper = getattr(model.config, WRAPPER_TYPE, None)
        rules = (wrapper and conversion_mapping.get_checkpoint_conversion_mapping(wrapper)) or []
        rules += conversion_mapping.get_model_conversion_mapping(model)
        converters = [rule for rule in rules if isinstance(rule, core_model_loading.WeightConverter)]
        renamings = [rule for rule in rules if not isinstance(rule, core_model_loading.WeightConverter)]
        by_pattern = {pattern: each for each in reversed(converters) for pattern in each.source_patterns}
        for stored in sorted(reader, key=core_model_loading.dot_natural_key):
            name, pattern = core_model_loading.rename_source_key(stored, renamings, converters)
            self.names[stored] = name
            if pattern is None:
                self.renamed[name] = stored
                continue
            converter = by_pattern[pattern]
            if list(map(repr, converter.operations)) in _STACKING and (
                number := _EXPERT_NUMBER.search(stored)
            ):
                self.listed[name][int(number[1]), converter.source_patterns.index(pattern)] = stored
                continue
            computation = self.computed.get(name) or _Computation(converter, name, {})
            computation.sources[stored] = pattern
            first, *others = converter.target_patterns
            self.computed |= dict.fromkeys(
                [name, *(name.replace(first, each) for each in others)], computation
            )

    def only_transposes(self, name: str) -> bool:
        """Returns whether a tensor of `computed` is one stored tensor, at most with two axes swapped."""
        converter, _, sources = self.computed[name]
        return len(sources) == 1 and [type(each).__name__ for each in converter.operations] == ["Transpose"]

    def _compute(self, name: str) -> Tensor:
        """Returns a tensor of `computed`."""
        assert self._reader is not None
        computation = self.computed[name]
        converter = copy.deepcopy(computation.converter)
        for stored, pattern in computation.sources.items():
            converter.add_tensor(computation.first_name, stored, pattern, partial(self._reader.read, stored))
        model = SimpleNamespace(config=self._config, get_parameter=self._placeholder)
        result = converter.convert(computation.first_name, model=model, config=self._config)[name]
        return result[0] if isinstance(result, list) else result

    def _placeholder(self, name: str) -> Tensor:
        return torch.empty(self.shapes[name], device="meta")
