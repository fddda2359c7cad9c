"""Chooses the examples of a training step, and packs them into micro-batches of planned lengths."""

import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_server.protocol.training import Example, Task


class MicroBatch(NamedTuple):
    """Examples that are packed into one row of tokens, followed by padding."""

    token_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    example_ids: NDArray[np.int32]  # for each token, the index of its example; -1 for padding
    loss_rows: NDArray[np.int64]  # the tokens whose prediction of the next one counts in the loss
    labels: NDArray[np.int64]  # for each of those, the next token


def step_examples(task: Task, step: int) -> list[Example]:
    """Returns a step's examples. They depend only on the seed and the step, so a resumed job repeats them."""
    settings, count = task.settings, len(task.examples)
    epoch, index = divmod(step, settings.steps_per_epoch(count))
    order = _shuffled(count, task.seed, epoch) if settings.shuffle else range(count)
    size = settings.examples_per_step
    return [task.examples[at] for at in order[index * size : (index + 1) * size]]


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Sequence[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def num_labels(examples: Sequence[Example]) -> int:
    return sum(end - start for example in examples for start, end in example.learned)


def split_examples(examples: Sequence[Example], max_tokens: int) -> Iterator[tuple[Example, ...]]:
    """Yields the examples of each micro-batch, in order."""
    group: list[Example] = []
    for example in examples:
        if sum(len(each.token_ids) for each in (*group, example)) > max_tokens:
            yield tuple(group)
            group = []
        group.append(example)
    yield tuple(group)


def pack(examples: Sequence[Example], lengths: Sequence[int]) -> MicroBatch:
    """Packs examples into the shortest of `lengths` that holds them."""
    used = sum(len(example.token_ids) for example in examples)
    length = next(length for length in lengths if length >= used)
    token_ids, positions = np.zeros(length, np.int64), np.zeros(length, np.int64)
    example_ids, rows, offset = np.full(length, -1, np.int32), list[int](), 0
    for index, example in enumerate(examples):
        span = slice(offset, offset + len(example.token_ids))
        token_ids[span], positions[span] = example.token_ids, range(len(example.token_ids))
        example_ids[span] = index
        rows += [offset + position - 1 for start, end in example.learned for position in range(start, end)]
        offset = span.stop
    loss_rows = np.array(rows, np.int64)
    return MicroBatch(token_ids, positions, example_ids, loss_rows, token_ids[loss_rows + 1])
