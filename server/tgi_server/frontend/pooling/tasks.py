"""Embeds texts, scores pairs and answers questions, for every entry point."""

import asyncio
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.frontend.pooling.call import PoolingCall
from tgi_server.frontend.pooling.inputs import InputOptions, PoolingInput, TextOrIds, Wording
from tgi_server.frontend.pooling.model import PoolingModel, Vector, unit
from tgi_server.frontend.pooling.spans import Span, best_span, windows_of
from tgi_server.frontend.sampling import check_range
from tgi_server.protocol.errors import ValidationError
from tgi_server.protocol.pooling import Pooling, PoolingTask

T = TypeVar("T")
Pair = tuple[str, str]


class Scored(NamedTuple):
    score: float
    ids: tuple[int, ...]  # of the pair


async def embed(
    call: PoolingCall,
    texts: Sequence[TextOrIds],
    options: InputOptions,
    wording: Wording,
    dimensions: Iterable[int | None] = (),
) -> list[Vector]:
    """Returns what `PoolingModel.embedding` takes."""
    return await call.run(lambda: encode_texts(call.model, texts, options, wording, dimensions))


def encode_texts(
    model: PoolingModel,
    texts: Sequence[TextOrIds],
    options: InputOptions,
    wording: Wording,
    dimensions: Iterable[int | None],
) -> list[PoolingInput]:
    """Also checks the `dimensions` that will be asked for, so that a bad one costs no work."""
    for each in dimensions:
        check_range("dimensions", each, 1, model.info.dimensions)
    return model.encoder.encode([(text,) for text in texts], options, wording)


def scoring_task(llm: AsyncLLM) -> PoolingTask:
    """Returns the task that scores a pair: an embedder does it only where there is no reranker."""
    models = llm.replicas.pooling_models
    return "embed" if "embed" in models and "rerank" not in models else "rerank"


async def score(
    call: PoolingCall, pairs: Sequence[Pair], options: InputOptions, wording: Wording, sigmoid: bool | None
) -> list[Scored]:
    """Returns a reranker's score of each pair, or the cosine of an embedder's two embeddings."""
    model = call.model
    if model.task == "rerank":
        results = await call.run(lambda: model.encoder.encode(pairs, options, wording))
        return [
            Scored(model.score(pooled, sigmoid), each.ids)
            for pooled, each in zip(results, call.inputs, strict=True)
        ]
    first_pairs: dict[str, int] = {}  # a text is embedded once, however many pairs have it
    for index, pair in enumerate(pairs):
        for text in pair:
            first_pairs.setdefault(text, index)
    by_pair = wording._replace(indices=list(first_pairs.values()))
    results = await embed(call, list(first_pairs), options, by_pair)
    vectors = dict(
        zip(first_pairs, (unit(model.embedding(each, None, None)) for each in results), strict=True)
    )
    ids = {text: each.ids for text, each in zip(first_pairs, call.inputs, strict=True)}
    return [Scored(float(vectors[one] @ vectors[other]), ids[one] + ids[other]) for one, other in pairs]


async def answer(call: PoolingCall, pairs: Sequence[Pair], max_tokens: int) -> list[Span]:
    """Returns the likeliest span of each question's context, over all the windows that it is cut into."""
    tokenizer, length = call.model.encoder.tokenizer, call.model.info.max_tokens
    windows: list[tuple[int, Any]] = []  # each with the index of its pair

    def encode() -> list[PoolingInput]:
        for index, (question, context) in enumerate(pairs):
            try:
                windows.extend((index, each) for each in windows_of(tokenizer, question, context, length))
            except ValidationError as error:
                raise ValidationError(f"Question {index}: {error}") from None
        return [PoolingInput(tuple(each.ids), Pooling("answer", bytes(each.type_ids))) for _, each in windows]

    def find_spans(results: Sequence[Vector]) -> list[Span]:
        found: list[list[Span]] = [[] for _ in pairs]
        for (index, window), logits in zip(windows, results, strict=True):
            found[index].append(best_span(window, logits.reshape(2, -1), pairs[index][1], max_tokens))
        return [max(spans, key=lambda span: span.score) for spans in found]

    return await asyncio.to_thread(find_spans, await call.run(encode))


def paired(firsts: Sequence[T], seconds: Sequence[T], names: str) -> list[tuple[T, T]]:
    """Pairs two lists of one length, or a list of one with all of the other."""
    if len(firsts) == 1:
        return [(firsts[0], second) for second in seconds]
    if len(seconds) == 1:
        return [(first, seconds[0]) for first in firsts]
    if len(firsts) != len(seconds):
        raise ValidationError(f"{names} must be of one length, or one must be a single text")
    return list(zip(firsts, seconds, strict=True))
