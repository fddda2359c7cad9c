"""Lets one expert stand for all of its layer's in a weightless model.

A layer's experts are alike, and a large model has tens of thousands. To build and run each takes minutes.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, TypeVar

from tgi_patches import listed_experts, stacked_experts
from tgi_patches.patch import PatchContext
from tgi_server.layers.linear import frozen

T = TypeVar("T")

_FIRST = ".experts.0."


class ExpertSample:
    """Removes all but the first expert of each layer, and then tells the names that the others would have."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}  # by the name of the block that has the experts

    def take(self, model: Any, context: PatchContext) -> None:
        """Changes a model that is not yet patched. Only the patches' routing works with experts missing."""
        names = {module: name for name, module in model.named_modules()}
        stack: Any
        block: Any
        for stack in stacked_experts.PATCH.find(model, context):
            self._counts[names[stack].rpartition(".")[0]] = len(stack.down_proj)
            for name, stacked in list(stack.named_parameters(recurse=False)):
                setattr(stack, name, frozen(stacked[:1]))
        for block in listed_experts.PATCH.find(model, context):
            if names[block] not in self._counts:
                self._counts[names[block]] = len(block.experts)
                block.experts = block.experts[:1]

    def all_values(self, values: dict[str, T]) -> dict[str, T]:
        """Returns the whole model's values by name, given the sample's."""
        return {
            name.replace(_FIRST, expert): values[name]
            for [name], expert in self._repeat((name,) for name in values)
        }

    def all_groups(self, groups: Iterable[tuple[str, ...]]) -> tuple[tuple[str, ...], ...]:
        """Returns the whole model's groups of sibling names, given the sample's."""
        return tuple(
            tuple([name.replace(_FIRST, expert) for name in group]) for group, expert in self._repeat(groups)
        )

    def _repeat(self, groups: Iterable[tuple[str, ...]]) -> Iterator[tuple[tuple[str, ...], str]]:
        """Yields each group with the part of its names that says which expert it is, in the model's order."""
        for block, alike in groupby(groups, lambda group: group[0].partition(_FIRST)[0]):
            run = list(alike)
            for index in range(self._counts.get(block, 1)):
                expert = f".experts.{index}."
                yield from ((group, expert) for group in run)
