"""Which examples a step takes, and how they are packed into rows of planned lengths."""

import random
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_server.protocol.training import Example, Task


class MicroBatch(NamedTuple):
    """Examples side by side, and then padding. All but the last two are by token."""

    token_ids: NDArray[np.int64]
    positions: NDArray[np.int64]
    owners: NDArray[np.int32]
    rows: NDArray[np.int64]  # the tokens whose next one is to be learned
    targets: NDArray[np.int64]


def step_examples(task: Task, step: int) -> list[Example]:
    """It follows from the seed and the step alone, so a job that resumes sees the same."""
    settings, count = task.settings, len(task.examples)
    epoch, place = divmod(step, settings.steps_an_epoch(count))
    order = _shuffled(count, task.seed, epoch) if settings.shuffle else range(count)
    return [task.examples[at] for at in order[place * settings.examples_a_step :][: settings.examples_a_step]]


@lru_cache(maxsize=1)
def _shuffled(count: int, seed: int, epoch: int) -> Sequence[int]:
    return random.Random(f"{seed} {epoch}").sample(range(count), count)


def learned_tokens(examples: Sequence[Example]) -> int:
    return sum(end - start for example in examples for start, end in example.learned)


def pack(examples: Sequence[Example], lengths: Sequence[int]) -> Iterator[MicroBatch]:
    group: list[Example] = []
    for example in examples:
        if sum(len(each.token_ids) for each in (*group, example)) > lengths[-1]:
            yield _lay_out(group, lengths)
            group = []
        group.append(example)
    yield _lay_out(group, lengths)


def _lay_out(examples: Sequence[Example], lengths: Sequence[int]) -> MicroBatch:
    used = sum(len(example.token_ids) for example in examples)
    length = next(length for length in lengths if length >= used)
    token_ids, positions, owners = (
        np.zeros(length, np.int64),
        np.zeros(length, np.int64),
        np.full(length, -1, np.int32),
    )
    rows, at = list[int](), 0
    for owner, example in enumerate(examples):
        own = slice(at, at + len(example.token_ids))
        token_ids[own], positions[own], owners[own] = example.token_ids, range(len(example.token_ids)), owner
        rows += [at + place - 1 for start, end in example.learned for place in range(start, end)]
        at = own.stop
    return MicroBatch(
        token_ids, positions, owners, np.array(rows, np.int64), token_ids[np.array(rows, np.int64) + 1]
    )
