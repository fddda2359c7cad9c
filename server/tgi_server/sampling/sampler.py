"""Gathers the rows' settings on the host, and runs the stages that some row needs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tgi_protocol.messages import Sampling, ScoredToken
from tgi_server.devices.base import Device
from tgi_server.engine.step import Chunk, History
from tgi_server.model.state import State
from tgi_server.sampling import stages
from tgi_server.sampling.noise import grid_side, gumbel_noise

# Factors are held between this and its inverse, where float32 logits cannot overflow.
_SMALLEST_FACTOR = 1e-20
_EVERY_STAGE = Sampling(temperature=0.5, top_k=2, typical_p=0.5, repetition_penalty=2.0)


class ScoredRow(NamedTuple):
    id: int
    logprob: float
    top_ids: Sequence[int] = ()
    top_logprobs: Sequence[float] = ()

    def keep_top(self, count: int) -> ScoredToken:
        kept = sum(logprob > -np.inf for logprob in self.top_logprobs[:count])
        return ScoredToken(self.id, self.logprob, tuple(self.top_ids[:kept]), tuple(self.top_logprobs[:kept]))


class Scores(NamedTuple):
    """Still on the device. Ids travel as floats, exact below 2**24, so that one transfer brings it all."""

    live_rows: int
    table: Tensor  # per row: id, log-probability, and perhaps the top ids and their log-probabilities

    def read(self) -> Iterator[ScoredRow]:
        for token_id, logprob, *top in self.table.tolist()[: self.live_rows]:
            count = len(top) // 2
            yield ScoredRow(int(token_id), logprob, [int(top_id) for top_id in top[:count]], top[count:])


class _Settings(NamedTuple):
    """Floats for one row on the host; columns on the device."""

    temperature: float
    top_k: float
    top_p: float
    typical_p: float
    repetition: float
    frequency: float
    presence: float
    is_random: float
    slot: float


class Sampler:
    def __init__(self, state: State, device: Device, max_top_n_tokens: int) -> None:
        self._state = state
        self._device = device
        self._vocab_size = state.token_counts.shape[1]
        self._spare_slot = state.token_counts.shape[0] - 1
        self._top_n = min(max_top_n_tokens, self._vocab_size)
        self._padding = self._settings(Sampling(), self._spare_slot)

    def start_slot(self, slot: int, history: History) -> None:
        counts = np.bincount(np.array(history.generated_ids, np.int64), minlength=self._vocab_size)
        row = counts.astype(np.float32)
        row[list(history.prompt_ids)] += stages.IN_PROMPT
        index = self._device.upload_ints([slot], 1).long()
        self._state.token_counts.index_copy_(0, index, self._device.upload(row[None]))

    def sample(self, logits: Tensor, chunks: Sequence[Chunk]) -> Scores:
        samplings = [chunk.sampling or Sampling() for chunk in chunks]
        rows = [
            self._settings(sampling, chunk.slot) for sampling, chunk in zip(samplings, chunks, strict=True)
        ]
        table = self._device.upload(np.array(rows + [self._padding] * (len(logits) - len(rows)), np.float32))
        temperature, top_k, top_p, typical_p, repetition, frequency, presence, is_random, slot = table.split(
            1, 1
        )
        slots, state = slot[:, 0].long(), self._state

        counts = None
        if any(sampling.has_penalty for sampling in samplings):
            counts = state.token_counts.index_select(0, slots)
            logits = stages.penalize(logits, counts, repetition, frequency, presence)
        random = any(row.is_random for row in rows)
        if random:
            logits = stages.apply_temperature(logits, temperature)
        if any(row.top_k < self._vocab_size or row.top_p < 1 for row in rows):
            logits = stages.keep_top(logits, top_k, top_p, self._device.sort_descending)
        if any(row.typical_p < 1 for row in rows):
            logits = stages.keep_typical(logits, typical_p)
        logprobs, token_ids = logits.log_softmax(-1), logits.argmax(-1)
        if random:
            drawn = stages.draw(logprobs, self._noise(samplings, chunks, len(logits)))
            token_ids = torch.where(is_random[:, 0] > 0, drawn, token_ids)

        state.last_tokens.index_copy_(0, slots, token_ids.int())
        if counts is not None:
            counts = counts.scatter_add(1, token_ids[:, None], torch.ones_like(slot))
            state.token_counts.index_copy_(0, slots, counts)
        return self._scores(logprobs, token_ids, len(rows), any(chunk.top_n_tokens for chunk in chunks))

    def score(self, logits: Tensor, token_ids: Sequence[int], with_top: bool) -> Scores:
        """Of given tokens, under the model's own distribution."""
        targets = self._device.upload_ints(token_ids, len(logits)).long()
        return self._scores(logits.log_softmax(-1), targets, len(token_ids), with_top)

    def warm(self, logits: Tensor) -> None:
        self.start_slot(self._spare_slot, History((), ()))
        for top_n_tokens in (0, 1):
            chunk = Chunk(
                request_id=0,
                slot=self._spare_slot,
                start=0,
                token_ids=(),
                block_ids=(),
                sampling=_EVERY_STAGE if top_n_tokens else Sampling(),
                top_n_tokens=top_n_tokens,
            )
            list(self.sample(logits, [chunk]).read())
            list(self.score(logits, [0], bool(top_n_tokens)).read())

    def _settings(self, sampling: Sampling, slot: int) -> _Settings:
        filters = sampling if sampling.temperature > 0 else Sampling(temperature=1.0)
        return _Settings(
            temperature=_factor(filters.temperature),
            top_k=min(filters.top_k or self._vocab_size, self._vocab_size),
            top_p=_mass(filters.top_p),
            typical_p=_mass(filters.typical_p),
            repetition=_factor(sampling.repetition_penalty),
            frequency=sampling.frequency_penalty,
            presence=sampling.presence_penalty,
            is_random=sampling.temperature > 0,
            slot=slot,
        )

    def _noise(self, samplings: Sequence[Sampling], chunks: Sequence[Chunk], rows: int) -> Tensor:
        padding = [0] * (rows - len(chunks))
        seeds = [sampling.seed for sampling in samplings] + padding
        positions = [chunk.end for chunk in chunks] + padding
        return self._device.upload(gumbel_noise(seeds, positions, 2 * grid_side(self._vocab_size)))

    def _scores(self, logprobs: Tensor, token_ids: Tensor, live_rows: int, with_top: bool) -> Scores:
        columns = [token_ids[:, None].float(), logprobs.gather(1, token_ids[:, None])]
        if with_top:
            top_logprobs, top_ids = logprobs.topk(self._top_n)
            columns += [top_ids.float(), top_logprobs]
        return Scores(live_rows, torch.cat(columns, 1))


def _factor(value: float) -> float:
    return min(max(value, _SMALLEST_FACTOR), 1 / _SMALLEST_FACTOR)


def _mass(value: float) -> float:
    return stages.KEEP_ALL if value >= 1 else max(value, _SMALLEST_FACTOR)
