"""Measures each precision's perplexity, and how often its likeliest token is the same as in float32."""

import importlib.util
import math
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from tgi_benchmark.display import progress, warn
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.prompts import load_tokenizer
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.messages import Request, ScoredToken

_WINDOW = 512
_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"dtype": name} for name in ("float32", "bfloat16", "float16")},
    **{f"{name} cache": {"kv_cache_dtype": name} for name in ("int8", "fp8_e4m3fn")},
    **{name: {"quantize": name} for name in ("int8", "int4")},
}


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
    with tempfile.TemporaryDirectory() as scratch:
        rows = dict(_SETTINGS)
        if _write_q4_0(model_id, Path(scratch)):
            rows["Q4_0's rounding"] = {"model_id": scratch, "dtype": "float32"}
        scores = {
            name: _score(
                name, Config.from_settings(**{"model_id": model_id, "device": "cpu"} | settings), windows
            )
            for name, settings in rows.items()
        }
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


def _write_q4_0(model_id: str, folder: Path) -> bool:
    """Writes the model with its decoder layers rounded by llama.cpp's own library, if that is possible."""
    if importlib.util.find_spec("gguf") is None:
        warn('Q4_0 will be skipped: run `pip install ".[benchmark]"` in the checkout.')
        return False
    import gguf
    import torch

    from tgi_server.model.saving import save_config_and_tokenizer, save_weights

    config = Config.from_settings(model_id=model_id, device="cpu")
    _, checkpoint, structure, _, _ = create_engine_config(config)
    reader, kind = checkpoint.weights(), gguf.GGMLQuantizationType.Q4_0
    shapes = {
        f"{each.name}.weight": (each.outputs, each.inputs) for each in structure.spec.linears if each.in_layer
    }
    assert reader is not None
    if checkpoint.scheme or any(
        name not in reader or reader.shape(name) != shape or shape[1] % gguf.GGML_QUANT_SIZES[kind][0]
        for name, shape in shapes.items()
    ):
        warn("Q4_0 will be skipped: it needs plain linear layers whose inputs fill its blocks.")
        return False

    def rounded(name: str) -> torch.Tensor:
        codes = gguf.quants.quantize(reader.read(name).float().numpy(), kind)
        return torch.from_numpy(gguf.quants.dequantize(codes, kind))

    save_weights(folder, ((name, rounded(name) if name in shapes else reader.read(name)) for name in reader))
    save_config_and_tokenizer(folder, checkpoint, checkpoint.config_json())
    return True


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
