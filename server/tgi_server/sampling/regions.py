"""The sampler's work on the device, cut into regions that are each compiled or captured once per size.

No tensor operation may come between two regions: a card would compile it while serving.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tgi_server.devices.base import Device, Function
from tgi_server.model.state import State
from tgi_server.sampling import stages


class Settings(NamedTuple):
    """A row of the settings table on the host, and its columns on the device."""

    temperature: Any
    top_k: Any
    top_p: Any
    typical_p: Any
    repetition: Any
    frequency: Any
    presence: Any
    is_random: Any
    slot: Any


def _columns(table: Tensor) -> Settings:
    return Settings(*table.split(1, 1))


def _slots(table: Tensor) -> Tensor:
    return _columns(table).slot.squeeze(1).long()


class Regions:
    """Token ids are int32 throughout, since a graph's key does not tell one dtype from another."""

    def __init__(self, state: State, device: Device, top_n: int) -> None:
        def region(function: Function) -> Function:
            return device.capture(device.compile(function), "sample")

        self._state = state
        self._top_n = top_n
        self._sort_descending = device.sort_descending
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

    def _start_slot(self, slot: Tensor, counts: Tensor) -> Tensor:
        self._state.token_counts.index_copy_(0, slot.long(), counts)
        return slot + 0  # a graph needs an output

    def _add_biases(self, logits: Tensor, table: Tensor) -> Tensor:
        return stages.add_biases(logits, *table.unbind())

    def _penalize(self, logits: Tensor, table: Tensor) -> Tensor:
        settings, counts = _columns(table), self._state.token_counts.index_select(0, _slots(table))
        return stages.penalize(logits, counts, settings.repetition, settings.frequency, settings.presence)

    def _apply_temperature(self, logits: Tensor, table: Tensor) -> Tensor:
        return stages.apply_temperature(logits, _columns(table).temperature)

    def _keep_top(self, logits: Tensor, table: Tensor) -> Tensor:
        settings = _columns(table)
        return stages.keep_top(logits, settings.top_k, settings.top_p, self._sort_descending)

    def _keep_typical(self, logits: Tensor, table: Tensor) -> Tensor:
        return stages.keep_typical(logits, _columns(table).typical_p)

    def _choose(self, logits: Tensor, table: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        logprobs, token_ids = logits.log_softmax(-1), logits.argmax(-1)
        if noise is not None:
            is_random = _columns(table).is_random.squeeze(1) > 0
            token_ids = torch.where(is_random, stages.draw(logprobs, noise), token_ids)
        token_ids = token_ids.int()
        self._state.last_tokens.index_copy_(0, _slots(table), token_ids)
        return logprobs, token_ids

    def _count(self, token_ids: Tensor, table: Tensor) -> Tensor:
        slots, chosen = _slots(table), token_ids[:, None].long()
        counts = self._state.token_counts.index_select(0, slots)
        counts = counts.scatter_add(1, chosen, torch.ones_like(chosen, dtype=counts.dtype))
        self._state.token_counts.index_copy_(0, slots, counts)
        return slots  # a graph needs an output

    def _normalize(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(-1)

    def _report(self, logprobs: Tensor, token_ids: Tensor, with_top: bool) -> Tensor:
        columns = [token_ids[:, None].float(), logprobs.gather(1, token_ids[:, None].long())]
        if with_top:
            top_logprobs, top_ids = logprobs.topk(self._top_n)
            columns += [top_ids.float(), top_logprobs]
        return torch.cat(columns, 1)
