"""Routes MoE tokens on static shapes in transformers 5, for every family that uses its experts interface.

There, a block's experts are slices of a few stacked tensors, whose layout the module's flags describe.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgi_patches.experts import EXAMPLES, Activation, FusedMoE, layer_names
from tgi_patches.patch import CLAMPED_SWIGLU, Edits, Gate, Patch, PatchContext, Target

_INTERFACE = "transformers.integrations.moe"
_NORM = "post_expert_norm"
_STACKS = {f"{name}{kind}" for name in ("gate_up_proj", "up_proj", "down_proj") for kind in ("", "_bias")}


class StackedPart(NamedTuple):
    """Where one expert's weight or bias lies in a stacked tensor."""

    stack: str  # the tensor's name in the stock module
    stack_shape: tuple[int, ...]
    expert: int
    part: int  # of the outputs, which hold the gate's and then the up projection's
    parts: int
    is_interleaved: bool
    is_transposed: bool

    def of(self, experts_tensor: Tensor) -> Tensor:
        """Returns the part, given the stacked tensor's slice for this expert."""
        rows = experts_tensor.t() if self.is_transposed else experts_tensor
        return rows[self.part :: self.parts] if self.is_interleaved else rows.chunk(self.parts)[self.part]


class Expert(nn.Module):
    """One expert, as linear layers whose weights are views of the stacked tensors."""

    def __init__(self, stack: Any, index: int, settings: FusedMoE.Settings) -> None:
        super().__init__()
        self._names, self.activation = settings.layer_names, settings.activation
        self.stacked_parts: dict[str, StackedPart] = {}  # by the name of the parameter
        *inputs, down = self._names
        first, is_interleaved = "gate_up_proj" if len(inputs) > 1 else "up_proj", _is_interleaved(stack)
        sources = {name: (first, part, len(inputs)) for part, name in enumerate(inputs)}
        for name, (source, part, parts) in (sources | {down: ("down_proj", 0, 1)}).items():
            self.add_module(name, layer := nn.Linear(1, 1, bias=False, device="meta"))
            for kind, stored in (("weight", source), ("bias", f"{source}_bias")):
                if (stacked := getattr(stack, stored, None)) is not None:
                    place = StackedPart(
                        stored, tuple(stacked.shape), index, part, parts, is_interleaved, stack.is_transposed
                    )
                    self.stacked_parts[f"{name}.{kind}"] = place
                    setattr(layer, kind, nn.Parameter(place.of(stacked[index]), requires_grad=False))
            layer.out_features, layer.in_features = layer.weight.shape

    def forward(self, hidden: Tensor) -> Tensor:
        *inputs, down = [getattr(self, name) for name in self._names]
        return down(self.activation(*[layer(hidden) for layer in inputs]))


class _OwnGate(Activation):
    """A family's own gate function, which takes the two projections as the stacked weight gives them."""

    def __init__(self, stack: Any) -> None:
        super().__init__(nn.Identity())
        self._apply_gate: Callable[[Tensor], Tensor] = stack._apply_gate
        self._is_interleaved = _is_interleaved(stack)
        self._constants = getattr(stack, "alpha", None), getattr(stack, "limit", None)

    @property
    def gate(self) -> Gate | None:
        """The clamped SwiGLU, if the function equals that on values beyond its limit too."""
        alpha, limit = self._constants
        if not (isinstance(alpha, float) and isinstance(limit, float | int)):
            return None
        gate, up = limit * torch.randn((2, 1, 64), generator=torch.Generator().manual_seed(0), device="cpu")
        clamped = gate.clamp(max=limit)
        wanted = clamped * (alpha * clamped).sigmoid() * (up.clamp(-limit, limit) + 1)
        return Gate(CLAMPED_SWIGLU, alpha, float(limit)) if self.forward(gate, up).allclose(wanted) else None

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        assert up is not None
        joined = (
            torch.stack([gate, up], -1).flatten(-2) if self._is_interleaved else torch.cat([gate, up], -1)
        )
        return self._apply_gate(joined)


def unstack(model: Any, stack: Any, activation: Activation, context: PatchContext) -> FusedMoE:
    """Returns the experts of a stock module, each with its own linear layers."""
    names = layer_names(model) if hasattr(stack, "gate_up_proj") else layer_names(model)[1:]
    has_norm = getattr(stack, "has_post_expert_norm", False)
    settings = FusedMoE.Settings(
        names, activation, context, stack._apply_post_expert_norm if has_norm else None
    )
    experts = FusedMoE(Expert(stack, index, settings) for index in range(len(stack.down_proj)))
    experts.settings = settings
    if has_norm:
        experts.add_module(_NORM, getattr(stack, _NORM))
    return experts


def _is_interleaved(stack: Any) -> bool:
    return not getattr(stack, "is_concatenated", True)


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    """Returns the modules that use the interface, and hold nothing but its stacked tensors and norm."""
    return [
        module
        for name, module in model.named_modules()
        if name.endswith(".experts")
        and hasattr(module, "_apply_gate")
        and {name.partition(".")[0] for name in module.state_dict()} <= _STACKS | {_NORM}
    ]


def _apply(model: Any, stack: Any, context: PatchContext, edits: Edits) -> None:
    has_gate = hasattr(stack, "gate_up_proj")
    if has_gate and (stack._apply_gate.__module__ != _INTERFACE or _is_interleaved(stack)):
        activation: Activation = _OwnGate(stack)
    else:
        activation = Activation(stack.act_fn)
    block = next(module for module in model.modules() if getattr(module, "experts", None) is stack)
    edits.set(block, "experts", unstack(model, stack, activation, context))


PATCH = Patch(
    targets=(
        Target(_INTERFACE, "batched_mm_experts_forward"),
        Target(_INTERFACE, "_default_apply_gate"),
        Target(_INTERFACE, "use_experts_implementation"),  # which sets the layout's flags
    ),
    reason="stock routing has data-dependent shapes, and stacked experts cannot be packed as linear layers",
    releases=">=5.0.0.dev0",
    remove_when="experts are linear layers again, routed on static shapes",
    find=_find,
    apply=_apply,
    examples=EXAMPLES,
    is_needed=lambda model: any(weight.dim() == 3 for weight in model.parameters()),
)
