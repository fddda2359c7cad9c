"""Runs the stages that some row needs, on the settings that the step brought along."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from tgi_server.engine.step import Chunk, History
from tgi_server.platforms.interface import Device
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.sampling import stages
from tgi_server.worker.sampling.logits_processors import Watermark, bias_rows, bit_rows
from tgi_server.worker.sampling.regions import Regions
from tgi_server.worker.sampling.settings import RowInputs, settings_of
from tgi_server.worker.state import State

_EVERY_STAGE = Sampling(
    temperature=0.5,
    top_k=2,
    typical_p=0.5,
    repetition_penalty=2.0,
    bias_ids=(0,),
    biases=(1.0,),
    watermark=True,
)


class Sampler:
    def __init__(self, state: State, device: Device, max_top_n_tokens: int, watermark: Watermark) -> None:
        self._watermark = watermark
        self._device = device
        self._vocab_size = state.token_counts.shape[1]
        self._spare_slot = state.token_counts.shape[0] - 1
        self._inputs = RowInputs(self._vocab_size, self._spare_slot)
        self._most_rows = len(state.row_inputs)
        self._regions = Regions(state, device, min(max_top_n_tokens, self._vocab_size))

    def start_slot(self, slot: int, history: History) -> None:
        counts = np.bincount(np.array(history.generated_ids, np.int64), minlength=self._vocab_size)
        row = counts.astype(np.float32)
        row[list(history.prompt_ids)] += stages.IN_PROMPT
        self._regions.start_slot(self._device.upload_ints([slot], 1), self._device.upload(row[None]))

    def load(self, hidden_rows: Sequence[int], chunks: Sequence[Chunk] = ()) -> None:
        """For rows that no step has brought along."""
        self._regions.load(self._device.upload(self._inputs.table(self._most_rows, hidden_rows, chunks)))

    def sample(self, logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        """The report, which is still on the device."""
        regions, samplings = self._regions, [chunk.sampling or Sampling() for chunk in chunks]
        kinds = {settings_of(sampling, self._vocab_size) for sampling in samplings}
        penalized = any(sampling.has_penalty for sampling in samplings)
        is_random = any(kind.is_random for kind in kinds)

        logits = self._steer(logits, samplings, chunks)
        if penalized:
            logits = regions.penalize(logits)
        if is_random:
            logits = regions.apply_temperature(logits)
        if any(kind.top_k < self._vocab_size or kind.top_p < 1 for kind in kinds):
            logits = regions.keep_top(logits)
        if any(kind.typical_p < 1 for kind in kinds):
            logits = regions.keep_typical(logits)
        logprobs, token_ids = regions.choose(logits, is_random)
        if penalized:
            regions.count(token_ids)
        return self._report(logprobs, token_ids, any(chunk.top_n_tokens for chunk in chunks))

    def score(self, logits: Tensor, token_ids: Sequence[int], with_top: bool) -> Tensor:
        """Of given tokens, under the model's own distribution."""
        targets = self._device.upload_ints(token_ids, logits.shape[0])
        return self._report(self._regions.normalize(logits), targets, with_top)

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
            self.load([0], [chunk])
            self.sample(make_logits(), [chunk]).tolist()
        self.score(make_logits(), [0], False).tolist()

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

    def _report(self, logprobs: Tensor, token_ids: Tensor, with_top: bool) -> Tensor:
        return self._device.keep(self._regions.report(logprobs, token_ids, with_top))
