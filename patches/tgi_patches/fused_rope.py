"""Replaces the rotary position embedding with the device's fused operator, where that computes the same.

Each family has its own copy of the stock function. Running it on the host shows which kinds of call rotate
halves as Llama does, and any other call still goes to the stock function.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tgi_patches.patch import Edits, Example, Patch, PatchContext
from tgi_patches.probe import computes, functions_called, plain_rotate

_FUNCTION = "apply_rotary_pos_emb"
_AXIS_KEYWORD = "unsqueeze_dim"

Rotate = Callable[[Tensor, Tensor, Tensor], Tensor]


class _Call(NamedTuple):
    """A kind of call. Its arguments are the heads, cos and sin, and perhaps the axis of the heads."""

    tensors: int  # 2 for the query and the key together, or 1
    axis: int | None
    channels: str  # those of a head that the angles cover: "all", or only the "first"
    has_wider_angles: bool  # they are in float32, and the heads are not


def _kind_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
    ranks = [each.dim() if isinstance(each, Tensor) else 0 for each in args]
    if ranks not in ([4, 3, 3], [4, 4, 3, 3]) or list(kwargs) not in ([], [_AXIS_KEYWORD]):
        return None
    heads, cos = args[0], args[-2]
    # A comparison of symbolic sizes becomes a constant only in a branch.
    channels = "first" if cos.shape[-1] < heads.shape[-1] else "all"
    return _Call(len(args) - 2, kwargs.get(_AXIS_KEYWORD), channels, cos.dtype != heads.dtype)


def _rotate_all(operator: Rotate, *args: Tensor, unsqueeze_dim: int = 1) -> Any:
    *tensors, cos, sin = args
    rotated = [
        _rotate(operator, heads.transpose(unsqueeze_dim, 2), cos, sin).transpose(unsqueeze_dim, 2)
        for heads in tensors
    ]
    return tuple(rotated) if len(rotated) > 1 else rotated[0]


def _rotate(operator: Rotate, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates heads of [batch, tokens, heads, dim]."""
    batch, tokens, _, dim = heads.shape
    width = cos.shape[-1]
    if width < dim:
        return torch.cat([_rotate(operator, heads[..., :width], cos, sin), heads[..., width:]], -1)
    cos, sin = (angles.expand(batch, tokens, dim).reshape(-1, 1, dim) for angles in (cos, sin))
    return operator(heads.flatten(0, 1).to(cos.dtype), cos, sin).unflatten(0, (batch, tokens)).to(heads.dtype)


def _matching_calls(stock: Callable[..., Any]) -> tuple[_Call, ...]:
    calls = (_Call(*each) for each in product((1, 2), (None, 1, 2), ("all", "first"), (False, True)))
    return tuple(call for call in calls if _matches(stock, call))


def _matches(stock: Callable[..., Any], call: _Call) -> bool:
    generator, options = torch.Generator().manual_seed(0), {_AXIS_KEYWORD: call.axis} if call.axis else {}
    heads = torch.randn((call.tensors, 2, 3, 5, 16), generator=generator).transpose(2, 1 + (call.axis or 1))
    angles = torch.randn((2, 2, 5, 16 if call.channels == "all" else 8), generator=generator)
    heads = heads.bfloat16() if call.has_wider_angles else heads
    return computes(partial(stock, **options), partial(_rotate_all, plain_rotate, **options), *heads, *angles)


def _stock_function(module: nn.Module) -> Any:
    """Returns the function of the module's family, which another model in the process may have replaced."""
    function = getattr(sys.modules[type(module).__module__], _FUNCTION, None)
    return getattr(function, "stock", function)


def _find(model: Any, context: PatchContext) -> list[nn.Module]:
    """Returns one module of each family that the model is made of, if that family's rotation matches."""
    by_family = {type(module).__module__: module for module in model.modules()} if context.operators else {}
    return [
        each for each in by_family.values() if (stock := _stock_function(each)) and _matching_calls(stock)
    ]


def _apply(model: Any, module: Any, context: PatchContext, edits: Edits) -> None:
    assert context.operators is not None
    operator, stock = context.operators.rotate, _stock_function(module)
    matching = _matching_calls(stock)

    def rotate(*args: Any, **kwargs: Any) -> Any:
        if _kind_of(args, kwargs) in matching:
            return _rotate_all(operator, *args, **kwargs)
        return stock(*args, **kwargs)

    vars(rotate)["stock"] = stock
    edits.set(sys.modules[type(module).__module__], _FUNCTION, rotate)


PATCH = Patch(
    targets=(),
    reason="the stock rotation is a chain of small operators, and the device has a fused one",
    releases=">=4.55",
    remove_when="transformers rotates with one operator of torch's, which a backend can fuse",
    find=_find,
    apply=_apply,
    examples=(Example("llama"), Example("gpt_neox")),
    is_needed=lambda model: functions_called(model)["neg"] > 0,
    is_optimization=True,
)
