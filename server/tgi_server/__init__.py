"""The inference server. The names that this module exports are its public Python library."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tgi_server.entrypoints.fine_tune import fine_tune
    from tgi_server.entrypoints.llm.beam_search import BeamSearchOutput, BeamSearchParams, BeamSearchSequence
    from tgi_server.entrypoints.llm.llm import LLM
    from tgi_server.entrypoints.llm.lora import LoRARequest
    from tgi_server.entrypoints.llm.params import (
        GuidedDecodingParams,
        SamplingParams,
        StructuredOutputsParams,
    )
    from tgi_server.entrypoints.llm.pooling import (
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingParams,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from tgi_server.entrypoints.llm.prompts import TextPrompt, TokensPrompt
    from tgi_server.entrypoints.llm.results import CompletionOutput, Logprob, RequestOutput
    from tgi_server.frontend.pooling.spans import Span
    from tgi_server.protocol.errors import RequestError, StartupError

# Imported on first use, as every process of the server imports this package.
_PUBLIC = {
    "LLM": "tgi_server.entrypoints.llm.llm",
    "SamplingParams": "tgi_server.entrypoints.llm.params",
    "LoRARequest": "tgi_server.entrypoints.llm.lora",
    "TextPrompt": "tgi_server.entrypoints.llm.prompts",
    "TokensPrompt": "tgi_server.entrypoints.llm.prompts",
    "BeamSearchOutput": "tgi_server.entrypoints.llm.beam_search",
    "BeamSearchParams": "tgi_server.entrypoints.llm.beam_search",
    "BeamSearchSequence": "tgi_server.entrypoints.llm.beam_search",
    "Logprob": "tgi_server.entrypoints.llm.results",
    "StructuredOutputsParams": "tgi_server.entrypoints.llm.params",
    "GuidedDecodingParams": "tgi_server.entrypoints.llm.params",
    "CompletionOutput": "tgi_server.entrypoints.llm.results",
    "RequestOutput": "tgi_server.entrypoints.llm.results",
    "EmbeddingOutput": "tgi_server.entrypoints.llm.pooling",
    "EmbeddingRequestOutput": "tgi_server.entrypoints.llm.pooling",
    "PoolingParams": "tgi_server.entrypoints.llm.pooling",
    "ScoringOutput": "tgi_server.entrypoints.llm.pooling",
    "ScoringRequestOutput": "tgi_server.entrypoints.llm.pooling",
    "RequestError": "tgi_server.protocol.errors",
    "StartupError": "tgi_server.protocol.errors",
    "Span": "tgi_server.frontend.pooling.spans",
    "fine_tune": "tgi_server.entrypoints.fine_tune",
}
__all__ = [
    "LLM",
    "BeamSearchOutput",
    "BeamSearchParams",
    "BeamSearchSequence",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "Span",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "fine_tune",
]


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'tgi_server' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC[name]), name)
