"""The engine: plan, scheduler, model wrapper, sampling and devices. These names are the library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tgi_library.llm import LLM
    from tgi_library.params import SamplingParams
    from tgi_library.results import CompletionOutput, RequestOutput
    from tgi_protocol.errors import RequestError, StartupError
    from tgi_server.extraction.spans import Span
    from tgi_server.training.library import fine_tune

# Imported on first use, as every process of the server imports this package.
_PUBLIC = {
    "LLM": "tgi_library.llm",
    "SamplingParams": "tgi_library.params",
    "CompletionOutput": "tgi_library.results",
    "RequestOutput": "tgi_library.results",
    "RequestError": "tgi_protocol.errors",
    "StartupError": "tgi_protocol.errors",
    "Span": "tgi_server.extraction.spans",
    "fine_tune": "tgi_server.training.library",
}
__all__ = [
    "LLM",
    "CompletionOutput",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "Span",
    "StartupError",
    "fine_tune",
]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tgi_server' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
