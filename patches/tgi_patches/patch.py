"""What a patch states about itself, and what it is given."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from torch import Tensor, nn


class FusedOperators(NamedTuple):
    """A device's own operators, so that no patch names a device."""

    # (hidden, weight, epsilon)
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    # (heads [tokens, heads, dim], cos and sin [tokens, 1, dim]); it rotates halves, as Llama does
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    # (each expert's gate and down layers, hidden, chosen, weights, the activation's name in a config).
    # None, if it does not take such layers.
    experts: Callable[[list[tuple[Any, Any]], Tensor, Tensor, Tensor, str], Tensor | None] | None = None


class Setting(NamedTuple):
    """How the model is served."""

    context_tokens: int
    operators: FusedOperators | None = None


class Target(NamedTuple):
    """Code that a patch replaces, or whose workings it relies on."""

    module: str
    definition: str  # a function or a class, dotted if it is nested

    @classmethod
    def of(cls, family: str, definition: str) -> "Target":
        return cls(f"transformers.models.{family}.modeling_{family}", definition)

    def __str__(self) -> str:
        return f"{self.module.rpartition('.')[2]}.{self.definition}"

    def bears_on(self, model: nn.Module) -> bool:
        """Shared code does on every model."""
        return ".models." not in self.module or self.module == type(model).__module__


class Example(NamedTuple):
    """A small model for the probe."""

    family: str
    config: Mapping[str, Any] = {}
    context_tokens: int = 12


class Edits:
    """Assignments that can be taken back."""

    def __init__(self) -> None:
        self._reversals = contextlib.ExitStack()

    def set(self, owner: Any, name: str, value: Any) -> None:
        if hasattr(owner, name):
            self._reversals.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._reversals.callback(delattr, owner, name)
        setattr(owner, name, value)

    def undo(self) -> None:
        self._reversals.close()


class Patch(NamedTuple):
    targets: tuple[Target, ...]
    reason: str
    releases: str  # of transformers. Give an upper bound only once a release makes the patch obsolete
    can_go_when: str
    find: Callable[[Any, Setting], list[nn.Module]]  # the parts of a model that it changes
    apply: Callable[[Any, Any, Setting, Edits], None]  # (model, one such part, ...)
    # The probe: on each example, `is_needed` holds before the patch and not after, and the logits stay.
    examples: tuple[Example, ...]
    is_needed: Callable[[Any], bool]
    only_for_speed: bool = False  # so a model is served without it, should it no longer fit

    def covers(self, release: str) -> bool:
        return SpecifierSet(self.releases).contains(release, prereleases=True)


def parts_named(model: nn.Module, targets: tuple[Target, ...]) -> list[nn.Module]:
    """The modules whose class is a target, or has a method that is."""
    classes = {(target.module, target.definition.partition(".")[0]) for target in targets}
    return [part for part in model.modules() if (type(part).__module__, type(part).__name__) in classes]
