"""torch.compile's process-wide settings, and its count of compilations."""

from typing import Any

import torch._dynamo
from torch._dynamo.callback import callback_handler

# Far above what a plan needs. With `fullgraph`, passing it is an error, and not a silent turn to eager.
_RECOMPILE_LIMIT = 4096

_compilations = 0


def compilations() -> int:
    return _compilations


def configure() -> None:
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.specialize_float = True
    if _count not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_count)


def _count(_: Any) -> None:
    global _compilations
    _compilations += 1
