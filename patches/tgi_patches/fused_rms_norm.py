"""Replaces RMSNorm with the device's fused operator, in every norm that computes the same on the host."""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgi_patches.patch import Edits, Example, Patch, PatchContext
from tgi_patches.probe import computes, functions_called, plain_rms_norm

_EPSILON_NAMES = ("variance_epsilon", "eps", "epsilon")
# These are the dtypes of an input and a weight. The output must have the first.
_DTYPES = ((torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.bfloat16))


class _Form(NamedTuple):
    """What a norm computes."""

    epsilon: float
    adds_one: bool  # it multiplies by 1 + weight, as Gemma does

    def scale(self, weight: Tensor) -> Tensor:
        # In 16 bits, the sum would lose the weight's last digits, so the operator then runs in float32.
        return 1 + weight.float() if self.adds_one else weight


class _FusedNorm(nn.Module):
    """Replaces the class of a stock norm, which therefore keeps its weight and the weight's name."""

    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        return self.operator(hidden_states, self.form.scale(self.weight), self.form.epsilon)


def _form_of(module: Any) -> _Form | None:
    """Returns the form of RMSNorm that a module computes, or None if it computes anything else."""
    epsilon = next((vars(module)[name] for name in _EPSILON_NAMES if name in vars(module)), None)
    if not isinstance(epsilon, float):
        return None
    tensors = [(name, each.dim()) for name, each in (*module.named_parameters(), *module.named_buffers())]
    if tensors != [("weight", 1)] or len(inspect.signature(module.forward).parameters) != 1:
        return None
    return next(
        (form for form in (_Form(epsilon, False), _Form(epsilon, True)) if _has_form(module, form)), None
    )


def _has_form(norm: Any, form: _Form) -> bool:
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(len(norm.weight), generator=generator)
    # The mean reveals a LayerNorm, the small row how epsilon is used, and the large row any clamping.
    sizes = torch.tensor([[form.epsilon**0.5], [1.0], [1e4]])
    hidden = (torch.randn(1, 3, len(weight), generator=generator) + 1) * sizes

    def stock(hidden: Tensor, weight: Tensor) -> Any:
        return torch.func.functional_call(norm, {"weight": weight}, (hidden,))

    def fused(hidden: Tensor, weight: Tensor) -> Tensor:
        return plain_rms_norm(hidden, form.scale(weight), form.epsilon)

    return all(computes(stock, fused, hidden.to(first), weight.to(second)) for first, second in _DTYPES)


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    return [module for module in model.modules() if _form_of(module)] if context.operators else []


def _apply(model: Any, norm: Any, context: PatchContext, edits: Edits) -> None:
    assert context.operators is not None
    edits.set(norm, "form", _form_of(norm))
    edits.set(norm, "operator", context.operators.rms_norm)
    edits.set(norm, "__class__", _FusedNorm)


PATCH = Patch(
    targets=(),
    reason="the stock norm is a chain of small operators, and the device has a fused one",
    releases=">=4.55",
    remove_when="transformers calls torch's rms_norm, which a backend can fuse",
    find=_find,
    apply=_apply,
    # A large epsilon makes any change in how it is used visible in the logits.
    examples=tuple(Example(family, {"rms_norm_eps": 0.01}) for family in ("llama", "qwen3", "gemma2")),
    is_needed=lambda model: not functions_called(model)["rms_norm"],
    is_optimization=True,
)
