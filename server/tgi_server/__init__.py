"""The inference server. The names that this module exports are its public Python library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tgi_server.entrypoints.fine_tune import fine_tune
    from tgi_server.entrypoints.llm.llm import LLM
    from tgi_server.entrypoints.llm.params import SamplingParams
    from tgi_server.entrypoints.llm.results import CompletionOutput, RequestOutput
    from tgi_server.protocol.errors import RequestError, StartupError
    from tgi_server.protocol.question_answering import Span

# Imported on first use, as every process of the server imports this package.
_PUBLIC = {
    "LLM": "tgi_server.entrypoints.llm.llm",
    "SamplingParams": "tgi_server.entrypoints.llm.params",
    "CompletionOutput": "tgi_server.entrypoints.llm.results",
    "RequestOutput": "tgi_server.entrypoints.llm.results",
    "RequestError": "tgi_server.protocol.errors",
    "StartupError": "tgi_server.protocol.errors",
    "Span": "tgi_server.protocol.question_answering",
    "fine_tune": "tgi_server.entrypoints.fine_tune",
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
