"""The engine: plan, scheduler, model wrapper, sampling and devices."""

import importlib
from typing import Any

# Imported on first use, as every process of the server imports this package.
_PUBLIC = {"fine_tune": "tgi_server.training.library"}
__all__ = ["fine_tune"]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tgi_server' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
