"""Gathers the rows' settings on the host, and runs the stages that some row needs."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from tgi_protocol.messages import Sampling, ScoredToken
from tgi_server.devices.base import Device
from tgi_server.engine.step import Chunk, History
from tgi_server.model.state import State
from tgi_server.sampling import stages
from tgi_server.sampling.noise import grid_side, gumbel_noise
from tgi_server.sampling.regions import Regions, Settings
from tgi_server.sampling.steering import Watermark, bias_rows, bit_rows

# Factors are held between this and its inverse, where float32 logits cannot overflow.
_SMALLEST_FACTOR = 1e-20
_EVERY_STAGE = Sampling(
    temperature=0.5,
    top_k=2,
    typical_p=0.5,
    repetition_penalty=2.0,
    bias_ids=(0,),
    biases=(1.0,),
    watermark=True,
)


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


class Sampler:
    def __init__(self, state: State, device: Device, max_top_n_tokens: int, watermark: Watermark) -> None:
        self._watermark = watermark
        self._device = device
        self._vocab_size = state.token_counts.shape[1]
        self._spare_slot = state.token_counts.shape[0] - 1
        self._padding = self._settings(Sampling(), self._spare_slot)
        self._regions = Regions(state, device, min(max_top_n_tokens, self._vocab_size))

    def start_slot(self, slot: int, history: History) -> None:
        counts = np.bincount(np.array(history.generated_ids, np.int64), minlength=self._vocab_size)
        row = counts.astype(np.float32)
        row[list(history.prompt_ids)] += stages.IN_PROMPT
        self._regions.start_slot(self._device.upload_ints([slot], 1), self._device.upload(row[None]))

    def sample(self, logits: Tensor, chunks: Sequence[Chunk]) -> Scores:
        regions, padded = self._regions, logits.shape[0]
        samplings = [chunk.sampling or Sampling() for chunk in chunks]
        rows = [self._settings(each, chunk.slot) for each, chunk in zip(samplings, chunks, strict=True)]
        table = self._device.upload(np.array(rows + [self._padding] * (padded - len(rows)), np.float32))
        penalized = any(sampling.has_penalty for sampling in samplings)
        noise = self._noise(samplings, chunks, padded) if any(row.is_random for row in rows) else None

        logits = self._steer(logits, samplings, chunks)
        if penalized:
            logits = regions.penalize(logits, table)
        if noise is not None:
            logits = regions.apply_temperature(logits, table)
        if any(row.top_k < self._vocab_size or row.top_p < 1 for row in rows):
            logits = regions.keep_top(logits, table)
        if any(row.typical_p < 1 for row in rows):
            logits = regions.keep_typical(logits, table)
        logprobs, token_ids = regions.choose(logits, table, noise)
        if penalized:
            regions.count(token_ids, table)
        return self._report(logprobs, token_ids, len(rows), any(chunk.top_n_tokens for chunk in chunks))

    def score(self, logits: Tensor, token_ids: Sequence[int], with_top: bool) -> Scores:
        """Of given tokens, under the model's own distribution."""
        targets = self._device.upload_ints(token_ids, logits.shape[0])
        return self._report(self._regions.normalize(logits), targets, len(token_ids), with_top)

    def warm(self, make_logits: Callable[[], Tensor]) -> None:
        self.start_slot(self._spare_slot, History((), ()))
        for sampling, top_n_tokens in ((Sampling(), 0), (_EVERY_STAGE, 1)):
            chunk = Chunk(
                request_id=0,
                slot=self._spare_slot,
                start=0,
                token_ids=(0,),
                block_ids=(),
                sampling=sampling,
                top_n_tokens=top_n_tokens,
            )
            list(self.sample(make_logits(), [chunk]).read())
        list(self.score(make_logits(), [0], False).read())

    def _steer(self, logits: Tensor, samplings: Sequence[Sampling], chunks: Sequence[Chunk]) -> Tensor:
        if any(sampling.bias_ids for sampling in samplings):
            logits = self._regions.add_biases(logits, self._device.upload(bias_rows(samplings, len(logits))))
        favoured = [
            self._watermark.favoured(chunk.token_ids[-1], self._vocab_size) if sampling.watermark else None
            for sampling, chunk in zip(samplings, chunks, strict=True)
        ]
        logits = self._shift(logits, favoured, self._watermark.delta, invert=False)
        return self._shift(logits, [chunk.allowed for chunk in chunks], -np.inf, invert=True)

    def _shift(self, logits: Tensor, masks: Sequence[bytes | None], amount: float, *, invert: bool) -> Tensor:
        if not any(masks):
            return logits
        words = self._device.upload(bit_rows(masks, len(logits), self._vocab_size, invert=invert))
        return self._regions.shift_flagged(logits, words, self._device.upload(np.array([amount], np.float32)))

    def _settings(self, sampling: Sampling, slot: int) -> Settings:
        filters = sampling if sampling.temperature > 0 else Sampling(temperature=1.0)
        return Settings(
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

    def _report(self, logprobs: Tensor, token_ids: Tensor, live_rows: int, with_top: bool) -> Scores:
        return Scores(live_rows, self._device.keep(self._regions.report(logprobs, token_ids, with_top)))


def _factor(value: float) -> float:
    return min(max(value, _SMALLEST_FACTOR), 1 / _SMALLEST_FACTOR)


def _mass(value: float) -> float:
    return stages.KEEP_ALL if value >= 1 else max(value, _SMALLEST_FACTOR)
