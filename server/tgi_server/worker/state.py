"""Every tensor that outlives a step. Each is allocated once, passed in, and updated in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from tgi_server.layers.attention.backend import AttentionBackend, LayerCache
from tgi_server.planner.planner import Plan
from tgi_server.worker.sampling.settings import row_width


class State(NamedTuple):
    """The tensors by slot have one more row than there are slots, for padding to write to."""

    caches: tuple[LayerCache, ...]  # by layer
    hidden: Tensor  # the last layer's output, where the head finds it whatever the step's shape was
    finite: Tensor  # by token of the last step: 1 if its hidden state is
    row_inputs: Tensor  # by sampled row of the last step: see sampling/settings.py
    last_tokens: Tensor  # by slot: lets a step start before the host has read the one before
    token_counts: Tensor  # by slot, for the penalties


def overwrite(buffer: Tensor, rows: Tensor) -> None:
    """Its first rows."""
    buffer.index_copy_(0, torch.arange(len(rows), device=rows.device), rows)


def allocate_state(plan: Plan, attention: AttentionBackend, device: torch.device) -> State:
    model, slots = plan.model, plan.limits.max_batch_size + 1
    caches = {
        layer: attention.allocate(group, getattr(torch, plan.device.dtype), device)
        for group in model.cache_groups
        for layer in group.layers
    }
    tokens = plan.buckets.max_tokens
    activation_dtype = getattr(torch, plan.device.activation_dtype)
    return State(
        caches=tuple(caches[layer] for layer in sorted(caches)),
        hidden=torch.zeros((tokens, model.hidden_size), dtype=activation_dtype, device=device),
        finite=torch.zeros(tokens, dtype=torch.float32, device=device),
        row_inputs=torch.zeros(
            (plan.buckets.sample[-1].tokens, row_width(model.vocab_size)), dtype=torch.float32, device=device
        ),
        last_tokens=torch.zeros(slots, dtype=torch.int32, device=device),
        token_counts=torch.zeros((slots, model.vocab_size), dtype=torch.float32, device=device),
    )
