"""Ways for the card to go wrong, named in its description's `faults`. None acts in a replayed graph."""

import torch

from habana_frameworks import CARD
from habana_frameworks.torch import _runtime


def recompilation(operator, args, kwargs, result):
    """One operator's recipe is never found again."""
    if operator is torch.ops.aten.argmax.default:
        _runtime.totals["graph_compilation"] += 1


def cpu_fallback(operator, args, kwargs, result):
    if operator is torch.ops.aten.argmax.default:
        _runtime.totals["cpu_fallback"] += 1


def wrong_token(operator, args, kwargs, result):
    """The second row of a batch gets its least likely token, so a request that runs alone is unharmed."""
    if operator is torch.ops.aten.argmax.default and result.dim() == 1 and len(result) > 1:
        result[1] = args[0][1].argmin()


def zero_for_large_angles(operator, args, kwargs, result):
    """Every card has this one, as the published sources of its kernels do."""
    if (
        operator in (torch.ops.aten.cos.default, torch.ops.aten.sin.default)
        and torch.is_inference_mode_enabled()
    ):
        result.masked_fill_(args[0].abs() > 8192, 0)


def plant():
    _runtime.observers.append(zero_for_large_angles)
    known = {fault.__name__: fault for fault in (recompilation, cpu_fallback, wrong_token)}
    _runtime.observers.extend(known[name] for name in CARD.get("faults", ()))
