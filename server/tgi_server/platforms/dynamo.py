"""Sets torch.compile's process-wide options and counts its compilations."""

from typing import Any

import torch._dynamo
from torch._dynamo.callback import callback_handler

# This is far above what any plan needs. With `fullgraph`, exceeding it raises an error instead of silently
# falling back to eager execution.
_RECOMPILE_LIMIT = 4096

_compilations = 0


def compilations() -> int:
    """Returns how many compilations torch.compile has started since `configure` was first called."""
    return _compilations


def configure() -> None:
    torch._dynamo.config.recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.accumulated_recompile_limit = _RECOMPILE_LIMIT
    torch._dynamo.config.specialize_float = True
    if _count_compilation not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_count_compilation)


def _count_compilation(_: Any) -> None:
    global _compilations
    _compilations += 1
