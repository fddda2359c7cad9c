"""The sampler, which turns logits into tokens and log-probabilities.

Its work on the device is cut into regions, each of which is compiled or captured once for each bucket. No
tensor operation may come between two regions, since a card would compile it while serving. Token ids are
int32 throughout, since a graph's key does not tell one dtype from another.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.config.groups import SamplingConfig
from tgi_server.engine.step import Chunk, History
from tgi_server.platforms.interface import Device, Function
from tgi_server.protocol.messages import Sampling
from tgi_server.worker.sampling import masks, rows
from tgi_server.worker.sampling.logits_processors import IN_PROMPT, PROCESSORS, Context
from tgi_server.worker.state import State, overwrite

_WARMUP_SAMPLING = Sampling(
    temperature=1.0, repetition_penalty=2.0, bias_ids=(0,), biases=(1.0,), watermark=True
)


class Sampler:
    """Runs the stages that some row needs, on the settings that the step saved in the state."""

    def __init__(self, state: State, device: Device, config: SamplingConfig) -> None:
        def region(function: Function) -> Function:
            return device.capture(device.compile(function), "sample")

        self._state = state
        self._device = device
        self._config = config
        self._spare_slot, self._vocab_size = len(state.token_counts) - 1, state.token_counts.shape[1]
        self._rows = rows.SamplingRows(self._vocab_size, self._spare_slot)
        self._noise_shape = rows.noise_shape(self._vocab_size)
        self._top_n = min(config.max_top_n_tokens, self._vocab_size)
        self._sort_descending = device.sort_descending
        self._choose_greedily = device.choose_greedily
        self._write_rows = region(self._write_rows_region)
        self._write_counts = region(self._write_counts_region)
        self._add_biases = region(masks.add_biases)
        self._shift_masked = region(masks.shift_masked)
        self._process = region(self._process_region)
        self._choose = region(self._choose_region)
        self._count = region(self._count_region)
        self._normalize = region(_log_softmax)
        self._report = region(self._report_region)

    def start_slot(self, slot: int, history: History) -> None:
        """Initialises a slot's penalty counts."""
        counts = np.bincount(np.array(history.generated_ids, np.int64), minlength=self._vocab_size)
        row = counts.astype(np.float32)
        row[list(history.prompt_ids)] += IN_PROMPT
        self._write_counts(self._device.upload_ints([slot], 1), self._device.upload(row[None]))

    def load_rows(self, hidden_rows: Sequence[int], chunks: Sequence[Chunk] = ()) -> None:
        """Replaces the sampling rows that the step saved, as scoring a prompt must."""
        packed = self._rows.pack(len(self._state.sampling_rows), hidden_rows, chunks)
        self._write_rows(self._device.upload(packed))

    def sample(self, logits: Tensor, chunks: Sequence[Chunk]) -> Tensor:
        """Samples a token for each chunk, and returns the report that `worker.outputs` reads."""
        samplings = [chunk.sampling or Sampling() for chunk in chunks]
        logits = self._apply_masks(logits, samplings, chunks)
        needed = {rows.needed_processors(sampling, self._vocab_size) for sampling in samplings}
        for index in sorted(frozenset().union(*needed)):
            logits = self._process(logits, index)
        logprobs, token_ids = self._choose(logits, any(each.temperature > 0 for each in samplings))
        if any(sampling.has_penalty for sampling in samplings):
            self._count(token_ids)
        with_top = any(chunk.top_n_tokens for chunk in chunks)
        return self._device.keep(self._report(logprobs, token_ids, with_top))

    def score(self, logits: Tensor, token_ids: Sequence[int], with_top: bool) -> Tensor:
        """Returns a report of the given tokens' log-probabilities under the model's own distribution."""
        targets = self._device.upload_ints(token_ids, logits.shape[0])
        return self._device.keep(self._report(self._normalize(logits), targets, with_top))

    def warm_up(self, make_logits: Callable[[], Tensor]) -> None:
        """Runs every region on one bucket's logits."""
        self.start_slot(slot := self._spare_slot, History((), ()))
        for sampling, top_n in ((Sampling(), 0), (_WARMUP_SAMPLING, 1)):
            chunk = Chunk(
                request_id=0,
                slot=slot,
                start=0,
                token_ids=(0,),
                block_tables=(),
                sampling=sampling,
                top_n_tokens=top_n,
            )
            self.load_rows([0], [chunk])
            self.sample(make_logits(), [chunk]).tolist()
        logits = make_logits()
        for index in range(len(PROCESSORS)):
            logits = self._process(logits, index)
        self.score(logits, [0], False).tolist()

    def _apply_masks(self, logits: Tensor, samplings: Sequence[Sampling], chunks: Sequence[Chunk]) -> Tensor:
        if any(sampling.bias_ids for sampling in samplings):
            logits = self._add_biases(logits, self._device.upload(masks.pack_biases(samplings, len(logits))))
        gamma = self._config.watermark_gamma
        green_lists = [
            masks.watermark_mask(chunk.token_ids[-1], self._vocab_size, gamma) if sampling.watermark else None
            for sampling, chunk in zip(samplings, chunks, strict=True)
        ]
        logits = self._shift(logits, green_lists, self._config.watermark_delta, invert=False)
        return self._shift(logits, [chunk.token_mask for chunk in chunks], -np.inf, invert=True)

    def _shift(self, logits: Tensor, bits: Sequence[bytes | None], amount: float, *, invert: bool) -> Tensor:
        if not any(bits):
            return logits
        words = self._device.upload(masks.pack_masks(bits, len(logits), self._vocab_size, invert=invert))
        return self._shift_masked(logits, words, self._device.upload(np.array([amount], np.float32)))

    def _slots(self, num_rows: int) -> Tensor:
        return self._state.sampling_rows[:num_rows, rows.SLOT].long()

    def _drafts(self, num_rows: int) -> tuple[Tensor, Tensor]:
        """Returns each row's draft token, and a matrix with 1 where a row follows a column's draft."""
        slots, draft_ids = self._slots(num_rows), self._state.sampling_rows[:num_rows, rows.DRAFT_ID]
        order = torch.arange(num_rows, device=slots.device)
        follows = (slots[:, None] == slots) & (order[:, None] >= order) & (draft_ids != rows.NO_DRAFT)
        return draft_ids, follows.float()

    def _write_rows_region(self, packed: Tensor) -> Tensor:
        overwrite(self._state.sampling_rows, packed)
        return packed[0] + 0  # a graph needs an output

    def _write_counts_region(self, slot: Tensor, counts: Tensor) -> Tensor:
        self._state.token_counts.index_copy_(0, slot.long(), counts)
        return slot + 0  # a graph needs an output

    def _process_region(self, logits: Tensor, index: int) -> Tensor:
        def token_counts() -> Tensor:
            draft_ids, follows = self._drafts(len(logits))
            counts = self._state.token_counts.index_select(0, self._slots(len(logits)))
            return counts.scatter_add(1, draft_ids.clamp(min=0).long().expand_as(follows), follows)

        settings = self._state.sampling_rows[: len(logits), rows.PROCESSOR_COLUMNS[index]].split(1, 1)
        return PROCESSORS[index].apply(logits, Context(token_counts, self._sort_descending), *settings)

    def _choose_region(self, logits: Tensor, is_random: bool) -> tuple[Tensor, Tensor]:
        logprobs, token_ids = self._choose_greedily(logits)
        if is_random:
            inputs = self._state.sampling_rows[: len(logits)]
            drawn = _draw(logprobs, inputs[:, rows.FIRST_NOISE :].unflatten(1, self._noise_shape))
            token_ids = torch.where(inputs[:, rows.IS_RANDOM] > 0, drawn, token_ids)
        token_ids = token_ids.int()
        self._state.last_tokens.index_copy_(0, self._slots(len(logits)), token_ids)
        return logprobs, token_ids

    def _count_region(self, token_ids: Tensor) -> Tensor:
        """Counts each sampled token, unless it follows a wrong draft. A slot's rows all get the same sum."""
        slots, (draft_ids, follows) = self._slots(len(token_ids)), self._drafts(len(token_ids))
        previous = torch.cat([token_ids[:1], token_ids])[:-1].float()
        is_kept = (follows * (draft_ids != previous).float()).sum(1) == 0
        added = ((slots[:, None] == slots) & is_kept).float()
        counts = self._state.token_counts.index_select(0, slots)
        counts = counts.scatter_add(1, token_ids.long().expand_as(added), added)
        self._state.token_counts.index_copy_(0, slots, counts)
        return slots  # a graph needs an output

    def _report_region(self, logprobs: Tensor, token_ids: Tensor, with_top: bool) -> Tensor:
        columns = [token_ids[:, None].float(), logprobs.gather(1, token_ids[:, None].long())]
        if with_top:
            top_logprobs, top_ids = logprobs.topk(self._top_n)
            columns += [top_ids.float(), top_logprobs]
        return torch.cat([torch.cat(columns, 1).flatten(), self._state.is_finite])


def _log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1)


def _draw(logprobs: Tensor, noise: Tensor) -> Tensor:
    """Draws a token id one digit at a time, by Gumbel-max on the mass of the ids that each digit leaves.

    It is exact, and its noise is only [rows, levels, choices]. Unlike a search through the cumulative sum, it
    almost never changes its choice when rounding moves the logits.
    """
    (num_rows, levels, choices), vocab_size = noise.shape, logprobs.shape[1]
    remaining = functional.pad(logprobs, (0, choices**levels - vocab_size), value=-torch.inf)
    first_id: Tensor | int = 0
    for level in range(levels - 1):
        groups = remaining.view(num_rows, choices, -1)
        digit = (groups.exp().sum(-1).log() + noise[:, level]).argmax(-1)
        remaining = groups.gather(1, digit[:, None, None].expand(num_rows, 1, groups.shape[2])).squeeze(1)
        first_id = first_id + digit * groups.shape[2]
    # Only a row of NaN can land in the padding. Its request fails, but its id must still be safe to use.
    return (first_id + (remaining + noise[:, -1]).argmax(-1)).clamp(max=vocab_size - 1)
