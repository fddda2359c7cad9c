"""Measures each precision's perplexity, and how often its likeliest token is the same as in float32."""

import math
import statistics
from collections.abc import Iterable, Sequence
from pydoc_data.topics import topics

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.prompts import load_tokenizer
from tgi_server.config.config import Config
from tgi_server.config.groups import Dtype
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.messages import Request, ScoredToken

_WINDOW = 512
_PRECISIONS: tuple[Dtype, ...] = ("float32", "bfloat16", "float16")


def default_texts() -> list[str]:
    """Returns Python's language reference, which is English prose that every installation has."""
    return sorted(set(topics.values()))


def measure_quality(model_id: str, texts: Iterable[str], tokens: int) -> dict[str, dict[str, float]]:
    tokenizer, windows = load_tokenizer(model_id), []
    for text in texts:
        if len(ids := tokenizer.encode(text).ids[: min(_WINDOW, tokens + 1)]) > 1:
            windows.append(tuple(ids))
            tokens -= len(ids) - 1
    if not windows:
        raise BenchmarkError("No text has more than one token: give longer ones in --prompts.")
    configs = {
        name: Config.from_settings(model_id=model_id, device="cpu", dtype=name) for name in _PRECISIONS
    }
    scores = {str(name): _score(name, config, windows) for name, config in configs.items()}
    scores["int8"] = _score(
        "int8", Config.from_settings(model_id=model_id, device="cpu", quantize="int8"), windows
    )
    perplexity = {name: math.exp(-statistics.fmean(t.logprob for t in own)) for name, own in scores.items()}
    return {
        name: {
            "Perplexity": perplexity[name],
            "Above float32, %": 100 * (perplexity[name] / perplexity["float32"] - 1),
            "Top-1 agreement, %": 100
            * statistics.fmean(a.top_ids == b.top_ids for a, b in zip(own, scores["float32"], strict=True)),
            "Tokens": len(own),
        }
        for name, own in scores.items()
    }


def _score(name: str, config: Config, windows: Sequence[tuple[int, ...]]) -> list[ScoredToken]:
    scores: list[ScoredToken] = []
    with progress(name, len(windows)) as advance:
        engine = create_engine(create_engine_config(config))
        while not engine.warmup.ready:
            engine.warmup.warm_next()
        for window in windows:
            engine.add(Request(id=0, prompt_ids=window, max_new_tokens=0, score_prompt=True, top_n_tokens=1))
            while engine.has_work:
                for output in engine.step().outputs:
                    if output.error is not None:
                        raise BenchmarkError(f"In {name}: {output.error}")
                    scores += output.prompt_scores
            advance(1)
    return scores
