"""The sampler's work on the device, cut into regions that are each compiled or captured once per size.

No tensor operation may come between two regions: a card would compile it while serving.
"""

import torch
from torch import Tensor

from tgi_server.platforms.interface import Device, Function
from tgi_server.worker.sampling import stages
from tgi_server.worker.sampling.settings import SETTINGS, Settings
from tgi_server.worker.state import State, overwrite


class Regions:
    """Token ids are int32 throughout, since a graph's key does not tell one dtype from another."""

    def __init__(self, state: State, device: Device, top_n: int) -> None:
        def region(function: Function) -> Function:
            return device.capture(device.compile(function), "sample")

        self._state = state
        self._top_n = top_n
        self._sort_descending = device.sort_descending
        self.load = region(self._load)
        self.start_slot = region(self._start_slot)
        self.add_biases = region(self._add_biases)
        self.shift_flagged = region(stages.shift_flagged)
        self.penalize = region(self._penalize)
        self.apply_temperature = region(self._apply_temperature)
        self.keep_top = region(self._keep_top)
        self.keep_typical = region(self._keep_typical)
        self.choose = region(self._choose)
        self.count = region(self._count)
        self.normalize = region(self._normalize)
        self.report = region(self._report)

    def _settings(self, rows: int) -> Settings:
        return Settings(*self._state.row_inputs[:rows, :SETTINGS].split(1, 1))

    def _slots(self, rows: int) -> Tensor:
        return self._settings(rows).slot.squeeze(1).long()

    def _load(self, table: Tensor) -> Tensor:
        overwrite(self._state.row_inputs, table)
        return table[0] + 0  # a graph needs an output

    def _start_slot(self, slot: Tensor, counts: Tensor) -> Tensor:
        self._state.token_counts.index_copy_(0, slot.long(), counts)
        return slot + 0  # a graph needs an output

    def _add_biases(self, logits: Tensor, table: Tensor) -> Tensor:
        return stages.add_biases(logits, *table.unbind())

    def _penalize(self, logits: Tensor) -> Tensor:
        settings, counts = (
            self._settings(len(logits)),
            self._state.token_counts.index_select(0, self._slots(len(logits))),
        )
        return stages.penalize(logits, counts, settings.repetition, settings.frequency, settings.presence)

    def _apply_temperature(self, logits: Tensor) -> Tensor:
        return stages.apply_temperature(logits, self._settings(len(logits)).temperature)

    def _keep_top(self, logits: Tensor) -> Tensor:
        settings = self._settings(len(logits))
        return stages.keep_top(logits, settings.top_k, settings.top_p, self._sort_descending)

    def _keep_typical(self, logits: Tensor) -> Tensor:
        return stages.keep_typical(logits, self._settings(len(logits)).typical_p)

    def _choose(self, logits: Tensor, is_random: bool) -> tuple[Tensor, Tensor]:
        logprobs, token_ids = logits.log_softmax(-1), logits.argmax(-1)
        if is_random:
            drawn = stages.draw(logprobs, self._state.row_inputs[: len(logits), SETTINGS:])
            token_ids = torch.where(self._settings(len(logits)).is_random.squeeze(1) > 0, drawn, token_ids)
        token_ids = token_ids.int()
        self._state.last_tokens.index_copy_(0, self._slots(len(logits)), token_ids)
        return logprobs, token_ids

    def _count(self, token_ids: Tensor) -> Tensor:
        slots, chosen = self._slots(len(token_ids)), token_ids[:, None].long()
        counts = self._state.token_counts.index_select(0, slots)
        counts = counts.scatter_add(1, chosen, torch.ones_like(chosen, dtype=counts.dtype))
        self._state.token_counts.index_copy_(0, slots, counts)
        return slots  # a graph needs an output

    def _normalize(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def _report(self, logprobs: Tensor, token_ids: Tensor, with_top: bool) -> Tensor:
        """In the form that model/transfers.py reads."""
        columns = [token_ids[:, None].float(), logprobs.gather(1, token_ids[:, None].long())]
        if with_top:
            top_logprobs, top_ids = logprobs.topk(self._top_n)
            columns += [top_ids.float(), top_logprobs]
        return torch.cat([torch.cat(columns, 1).flatten(), self._state.finite])
