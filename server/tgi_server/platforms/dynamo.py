"""Sets torch.compile's process-wide options and counts its compilations."""

from typing import Any

import torch._dynamo
from torch._dynamo.callback import callback_handler
from torch.fx.experimental import _config as shape_config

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
    # Dimensions that happen to be equal in one bucket must not be assumed to be always equal.
    shape_config.use_duck_shape = False
    # Several traces may accept one shape. Trying the oldest first keeps a bucket on the trace that it was
    # warmed on. With the most recently used first, it could move to another, and compile while serving.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    if _count_compilation not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_count_compilation)


def _count_compilation(_: Any) -> None:
    global _compilations
    _compilations += 1
