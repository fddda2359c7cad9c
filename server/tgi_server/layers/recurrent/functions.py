"""Replacements for the functions through which transformers' recurrent layers mix tokens.

Each takes the stock function's arguments, for one row of packed tokens, and calls a `Recurrence`.
"""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.recurrent.operators import Recurrence, ScanInputs

_NORM_EPSILON = 1e-6


class _StateInPool:
    """What a stock layer is given for a state that it would convert and store in its cache."""

    def to(self, *_: Any) -> "_StateInPool":
        return self


STATE_IN_POOL = _StateInPool()


class _Binding(threading.local):
    """The recurrence of the layer call in progress."""

    recurrence: Recurrence | None = None


RECURRENT = _Binding()


def causal_convolution(
    recurrence: Recurrence,
    conv1d: Any,
    hidden_states: Tensor,
    cache: Any,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    if dilation != 1 or activation not in (None, "silu", "swish"):
        raise NotImplementedError("a convolution with a dilation or an unusual activation")
    output = recurrence.convolve(hidden_states.squeeze(0).t().float(), conv1d.weight.squeeze(1).float())
    output = output if conv1d.bias is None else output + conv1d.bias.float()
    return (functional.silu(output) if activation else output).to(hidden_states.dtype).t()[None]


def gated_delta_rule(
    recurrence: Recurrence,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    chunk_size: int = 0,
    initial_state: None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, object]:
    queries, keys = (_for_each_head(each, value.shape[2]) for each in (query, key))
    if use_qk_l2norm_in_kernel:
        queries, keys = _normalized(queries), _normalized(keys)
    # Kimi's delta attention has a decay for each of a key's channels.
    log_decay, gate = (each.squeeze(0).float().reshape(*keys.shape[:2], -1) for each in (g, beta))
    scale = operator.index(key.shape[-1]) ** -0.5  # a symbolic width would be computed with in float64
    inputs = ScanInputs(queries * scale, keys, value.squeeze(0).float(), log_decay, gate)
    return recurrence.scan(inputs).to(query.dtype)[None], STATE_IN_POOL


def mamba2_scan(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    return_final_states: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, object]:
    steps, values = dt.squeeze(0).float(), hidden_states.squeeze(0).float()
    steps = steps if dt_bias is None else steps + dt_bias.float()
    steps = functional.softplus(steps) if dt_softplus else steps
    steps = steps.clamp(dt_limit[0], min(dt_limit[1], torch.finfo(torch.float32).max))[..., None]
    queries, keys = (_for_each_head(each, values.shape[1]) for each in (C, B))
    output = recurrence.scan(ScanInputs(queries, keys, values * steps, steps * A.float()[:, None], None))
    output = (output if D is None else output + D.float()[:, None] * values)[None]
    return (output, STATE_IN_POOL) if return_final_states else output


def selective_scan(
    recurrence: Recurrence,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    use_mambapy: bool = False,
    use_associative_scan: bool = False,
    **_: Any,
) -> Tensor | tuple[Tensor, object]:
    """Runs Mamba 1's scan, in which each channel is a head. Its tensors have the tokens last."""
    values, steps, keys, queries = (each.squeeze(0).t().float() for each in (hidden_states, dt, B, C))
    steps = steps if delta_bias is None else steps + delta_bias.float()
    steps = (functional.softplus(steps) if delta_softplus else steps)[..., None]
    inputs = ScanInputs(queries[:, None], keys[:, None], values[..., None] * steps, steps * A.float(), None)
    output = recurrence.scan(inputs).squeeze(2)
    output = (output if D is None else output + D.float() * values).t()[None]
    output = output if z is None else output * functional.silu(z)
    return (output, STATE_IN_POOL) if return_last_state else output


def _normalized(values: Tensor) -> Tensor:
    return values * ((values * values).sum(-1, keepdim=True) + _NORM_EPSILON).rsqrt()


def _for_each_head(grouped: Tensor, heads: int) -> Tensor:
    """Turns [1, tokens, groups, width] into [tokens, heads, width] in float32."""
    rows = grouped.squeeze(0).float()
    return rows[:, :, None].expand(-1, -1, heads // rows.shape[1], -1).flatten(1, 2)


def when_bound(replacement: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that is the stock one outside our layer calls, such as for a reference model."""

    def function(*args: Any, **kwargs: Any) -> Any:
        recurrence = RECURRENT.recurrence
        return stock(*args, **kwargs) if recurrence is None else replacement(recurrence, *args, **kwargs)

    return function
