"""The `embeddings` mode: compares `LLM.embed` with sentence-transformers, on texts of mixed length."""

import importlib.util
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tgi_benchmark.display import progress
from tgi_benchmark.errors import BenchmarkError
from tgi_benchmark.quality import default_texts
from tgi_benchmark.results import Figures, Workload
from tgi_server.entrypoints.llm.llm import LLM
from tgi_server.protocol.errors import RequestError

_BATCH_SIZES = (4, 8, 16, 32, 64, 128)
_FEWEST_WORDS, _MOST_WORDS = 4, 160  # from a query to a passage
_WARM_UP_TEXTS = 32
_TOLERANCE = 1e-3
_OURS = "LLM.embed"


def measure_embeddings(model_id: str, workload: Workload) -> Figures:
    """Returns each run's texts a second. Both sides compute in float32, and truncate what is too long."""
    if importlib.util.find_spec("sentence_transformers") is None:
        raise BenchmarkError('This mode needs sentence-transformers: run `pip install ".[benchmark]"`.')
    rng, words, rows = random.Random(workload.seed), " ".join(default_texts()).split(), {}
    with (
        LLM(model_id, device="cpu", dtype="float32", warmup="full") as llm,
        progress("Measuring", workload.runs) as advance,
    ):
        from sentence_transformers import SentenceTransformer  # torch must follow the device's set-up

        peer = SentenceTransformer(model_id, device="cpu").float()
        variants: dict[str, Callable[[list[str]], Any]] = {_OURS: partial(_embed, llm)}
        for size in _BATCH_SIZES:
            variants[f"Batch {size}"] = partial(peer.encode, batch_size=size, show_progress_bar=False)
        for number in range(workload.runs + 1):  # run 0 is the warm-up
            count = workload.requests_per_run
            texts = [_random_text(rng, words) for _ in range(count if number else min(count, _WARM_UP_TEXTS))]
            row = _texts_per_second(variants, rng.sample(list(variants), len(variants)), texts)
            if number:
                best = max(speed for name, speed in row.items() if name != _OURS)
                rows[f"run {number}"] = row | {"Ratio": row[_OURS] / best}
                advance(1)
    return {"Texts a second": rows}


def _random_text(rng: random.Random, words: Sequence[str]) -> str:
    """Returns a stretch of prose, whose length is uniform on a logarithmic scale."""
    length = round(_FEWEST_WORDS * (_MOST_WORDS / _FEWEST_WORDS) ** rng.random())
    start = rng.randrange(len(words) - length)
    return " ".join(words[start : start + length])


def _embed(llm: LLM, texts: list[str]) -> list[list[float]]:
    try:
        results = llm.embed(texts, truncate_prompt_tokens=-1, use_tqdm=False)
    except RequestError as error:
        raise BenchmarkError(f"The texts cannot be embedded: {error}.") from None
    return [result.outputs.embedding for result in results]


def _texts_per_second(
    variants: dict[str, Callable[[list[str]], Any]], order: Sequence[str], texts: list[str]
) -> dict[str, float]:
    speeds, embeddings = dict.fromkeys(variants, 0.0), {}
    for name in order:
        started = time.perf_counter()
        embeddings[name] = variants[name](texts)
        speeds[name] = len(texts) / (time.perf_counter() - started)
    if not all(np.allclose(embeddings[_OURS], each, atol=_TOLERANCE) for each in embeddings.values()):
        raise BenchmarkError("The two sides' embeddings differ, so their speeds cannot be compared.")
    return speeds
