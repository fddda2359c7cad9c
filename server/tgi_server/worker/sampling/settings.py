"""Each sampled row's inputs, as one row of floats: its hidden state's place, its settings, its noise."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tgi_server.engine.step import Chunk
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.sampling import stages
from tgi_server.worker.sampling.noise import grid_side, gumbel_noise

# Factors are held between this and its inverse, where float32 logits cannot overflow.
_SMALLEST_FACTOR = 1e-20


class Settings(NamedTuple):
    """A row's first columns: numbers on the host, and tensors on the device."""

    hidden_row: Any
    slot: Any
    temperature: Any
    top_k: Any
    top_p: Any
    typical_p: Any
    repetition: Any
    frequency: Any
    presence: Any
    is_random: Any


SETTINGS = len(Settings._fields)


def row_width(vocab_size: int) -> int:
    return SETTINGS + 2 * grid_side(vocab_size)


class RowInputs:
    def __init__(self, vocab_size: int, spare_slot: int) -> None:
        self.vocab_size = vocab_size
        self._padding = settings_of(Sampling(), vocab_size)._replace(slot=spare_slot)

    def table(
        self, count: int, hidden_rows: Sequence[int], chunks: Sequence[Chunk] = ()
    ) -> NDArray[np.float32]:
        """`count` rows. Those beyond `chunks` have neutral settings, and the spare slot."""
        table = np.zeros((count, row_width(self.vocab_size)), np.float32)
        table[:, :SETTINGS] = self._padding
        samplings = [chunk.sampling or Sampling() for chunk in chunks]
        if chunks:
            packed = b"".join([_packed_settings(each, self.vocab_size) for each in samplings])
            table[: len(chunks), :SETTINGS] = np.frombuffer(packed, np.float32).reshape(-1, SETTINGS)
            table[: len(chunks), 1] = [chunk.slot for chunk in chunks]
        table[: len(hidden_rows), 0] = hidden_rows
        if drawn := [row for row, sampling in enumerate(samplings) if sampling.temperature > 0]:
            seeds, positions = [samplings[row].seed for row in drawn], [chunks[row].end for row in drawn]
            table[drawn, SETTINGS:] = gumbel_noise(seeds, positions, table.shape[1] - SETTINGS)
        return table


@lru_cache(maxsize=1024)
def settings_of(sampling: Sampling, vocab_size: int) -> Settings:
    filters = sampling if sampling.temperature > 0 else Sampling(temperature=1.0)
    return Settings(
        hidden_row=0,
        slot=0,
        temperature=_factor(filters.temperature),
        top_k=min(filters.top_k or vocab_size, vocab_size),
        top_p=_mass(filters.top_p),
        typical_p=_mass(filters.typical_p),
        repetition=_factor(sampling.repetition_penalty),
        frequency=sampling.frequency_penalty,
        presence=sampling.presence_penalty,
        is_random=sampling.temperature > 0,
    )


@lru_cache(maxsize=1024)
def _packed_settings(sampling: Sampling, vocab_size: int) -> bytes:
    return np.array(settings_of(sampling, vocab_size), np.float32).tobytes()


def _factor(value: float) -> float:
    return min(max(value, _SMALLEST_FACTOR), 1 / _SMALLEST_FACTOR)


def _mass(value: float) -> float:
    return stages.KEEP_ALL if value >= 1 else max(value, _SMALLEST_FACTOR)
