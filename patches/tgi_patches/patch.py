"""What a patch states about itself, and what a device gives it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor


class FusedOperators(NamedTuple):
    """A device's own operators, so that no patch names a device."""

    # (hidden, weight, epsilon)
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    # (heads [tokens, heads, dim], cos and sin [tokens, 1, dim]); it rotates halves, as Llama does
    rotate: Callable[[Tensor, Tensor, Tensor], Tensor]


class Target(NamedTuple):
    family: str  # a folder of transformers.models
    attribute: str  # a dotted path within its modeling module

    @property
    def module(self) -> str:
        return f"transformers.models.{self.family}.modeling_{self.family}"


class Patch(NamedTuple):
    targets: tuple[Target, ...]
    reason: str
    releases: str  # of transformers
    can_go_when: str
    make_replacement: Callable[[FusedOperators], Callable[..., Any]]
