"""A tensor sent to "hpu" is copied, and stays on the CPU: stock torch has no such device."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from habana_frameworks.torch._runtime import totals


def _is_card(value):
    return isinstance(value, (str, torch.device)) and str(value).startswith("hpu")


def _on_cpu(function, **extra):
    # torch.compile can trace a call of this wrapper, but not of the builtin that it has replaced.
    @torch.compiler.allow_in_graph
    def original(*args, **kwargs):
        return function(*args, **kwargs)

    def redirected(*args, **kwargs):
        if torch.compiler.is_compiling() or not any(map(_is_card, [*args, *kwargs.values()])):
            return original(*args, **kwargs)
        args = ["cpu" if _is_card(value) else value for value in args]
        kwargs = {name: "cpu" if _is_card(value) else value for name, value in kwargs.items()}
        with _disable_current_modes():  # a transfer is no operator
            result = function(*args, **kwargs | extra)
        # A step's own inputs are soon freed.
        totals["placed_bytes"] += 0 if torch.is_inference_mode_enabled() else result.nbytes
        return result

    return redirected


def install():
    torch.Tensor.to = _on_cpu(torch.Tensor.to, copy=True)
    torch.zeros = _on_cpu(torch.zeros)
