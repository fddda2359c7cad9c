"""Defines a patch: its targets, its probe, and the context in which it is applied."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from packaging.specifiers import SpecifierSet
from torch import Tensor, nn

CLAMPED_SWIGLU = "clamped_swiglu"


class Gate(NamedTuple):
    """What an expert computes from its gate and up projections, in terms that a fused operator may know."""

    name: str  # the config's name for the function on the gate, or CLAMPED_SWIGLU
    alpha: float = 0  # of gpt-oss's clamped SwiGLU, like the next
    limit: float = 0


class FusedOperators(NamedTuple):
    """The fused operators that a device supplies, so that patches need not know any device."""

    # Takes (hidden, weight, epsilon). It computes in the wider of their dtypes, and returns that of `hidden`.
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    # Takes (heads [tokens, heads, dim], cos and sin [tokens, 1, dim]), and rotates halves as Llama does.
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]
    # Takes (each expert's gate and down layers, hidden, expert ids, weights, the gate, the first expert's
    # id). Other ids add nothing. Returns None if it does not support those layers.
    experts: Callable[[list[tuple[Any, Any]], Tensor, Tensor, Tensor, Gate, int], Tensor | None] | None = None


# Takes (each expert's layer, inputs [tokens, size] or [tokens, top_k, size], expert ids [tokens, top_k]),
# and returns [tokens, top_k, outputs], or None if it does not support those layers.
GroupedLinear = Callable[[Sequence[Any], Tensor, Tensor], Tensor | None]


class PatchContext(NamedTuple):
    """What a patch needs to know about the server: the context length and the device's operators."""

    context_tokens: int
    operators: FusedOperators | None = None
    rope_table_positions: int = 0  # 0 if the device can compute the cosine and sine of every position
    grouped_linear: GroupedLinear | None = None


class Target(NamedTuple):
    """A function or class of transformers that a patch replaces or relies on."""

    module: str
    definition: str  # a function or a class, dotted if it is nested

    @classmethod
    def of(cls, family: str, definition: str) -> "Target":
        return cls(f"transformers.models.{family}.modeling_{family}", definition)

    def __str__(self) -> str:
        return f"{self.module.rpartition('.')[2]}.{self.definition}"

    def applies_to(self, model: nn.Module) -> bool:
        """Returns whether the model may use this code. Code outside `models/` applies to every model."""
        return ".models." not in self.module or self.module in source_modules(model)


class Example(NamedTuple):
    """A small random model on which a patch is probed."""

    family: str
    config: Mapping[str, Any] = {}
    context_tokens: int = 12
    attention: str = "eager"  # the attention implementation


class Edits:
    """Sets attributes and remembers their old values, so that a patch can be undone."""

    def __init__(self) -> None:
        self._undo_stack = contextlib.ExitStack()

    def set(self, owner: Any, name: str, value: Any) -> None:
        if hasattr(owner, name):
            self._undo_stack.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._undo_stack.callback(delattr, owner, name)
        setattr(owner, name, value)

    def intercept(self, owner: Any, name: str, interceptor: Callable[..., Any]) -> None:
        """Sends a function's calls to `interceptor`, with the function as the first argument.

        The function belongs to every model of its family in the process, so it is wrapped only once.
        """
        function = getattr(owner, name)
        if interceptor in (present := getattr(function, "interceptors", ())):
            return

        @functools.wraps(function)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return interceptor(function, *args, **kwargs)

        vars(intercepted)["interceptors"] = (*present, interceptor)
        self.set(owner, name, intercepted)

    def undo(self) -> None:
        self._undo_stack.close()


class Patch(NamedTuple):
    """A run-time patch to transformers. Each patch module defines one, named PATCH."""

    targets: tuple[Target, ...]  # empty if the patch runs the model's own code to find what it computes
    reason: str  # why the stock code is unsuitable; logged when the patch is applied
    releases: str  # transformers versions; set an upper bound only once the patch is obsolete
    remove_when: str  # the condition under which the patch can be deleted
    find: Callable[[Any, PatchContext], list[nn.Module]]  # returns the modules that the patch changes
    apply: Callable[[Any, Any, PatchContext, Edits], None]  # patches one of those modules
    # The probe checks on each example that `is_needed` holds before the patch and not after it, and that the
    # logits do not change.
    examples: tuple[Example, ...]
    is_needed: Callable[[Any], bool]
    # if true, a patch that fails its probe is skipped instead of stopping startup
    is_optimization: bool = False

    def covers(self, release: str) -> bool:
        return SpecifierSet(self.releases).contains(release, prereleases=True)


def is_paged(model: Any) -> bool:
    """Returns whether the model was built for an attention function of ours, and not for the stock one."""
    return model.config.get_text_config()._attn_implementation not in ("eager", "sdpa")


def source_modules(model: nn.Module) -> list[str]:
    """Returns the Python modules that define the model's classes. A multimodal model has several."""
    return list(dict.fromkeys(type(module).__module__ for module in model.modules()))


def find_target_modules(model: nn.Module, targets: tuple[Target, ...]) -> list[nn.Module]:
    """Returns the modules whose class is a target or has a method that is a target."""
    classes = {(target.module, target.definition.partition(".")[0]) for target in targets}
    return [
        module for module in model.modules() if (type(module).__module__, type(module).__name__) in classes
    ]
