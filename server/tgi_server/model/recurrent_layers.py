"""Recognizes the recurrent functions of a stock model's module, and puts ours in their place.

A function is replaced only if ours takes all its arguments, and gives its results on random values. A model
that keeps any other state asks its cache for it, and `attention_checks` then refuses it.
"""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.engine.step import Chunk
from tgi_server.layers.recurrent import functions
from tgi_server.layers.recurrent.functions import RECURRENT
from tgi_server.layers.recurrent.metadata import StateLayout
from tgi_server.layers.recurrent.operators import PooledRecurrence, ScanInputs
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.recurrent_shapes import SPARE_STATES
from tgi_server.planner.specs import StateSpec

_TOKENS, _GROUPS, _HEADS, _WIDTH, _TAPS = 5, 2, 4, 3, 3
_TOLERANCE = 1e-4

_Random = Callable[..., Tensor]
_Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StateRecorder:
    """A `Recurrence` that computes nothing, and lists the states that the layers would need."""

    def __init__(self) -> None:
        self.layer = 0
        self.states: list[StateSpec] = []

    def convolve(self, inputs: Tensor, weight: Tensor) -> Tensor:
        channels, taps = weight.shape
        self.states.append(StateSpec(self.layer, "convolution", (taps - 1, channels)))
        return inputs

    def scan(self, inputs: ScanInputs) -> Tensor:
        _, heads, value_dim = inputs.value.shape
        self.states.append(StateSpec(self.layer, "scan", (heads, inputs.key.shape[2], value_dim)))
        return inputs.value


@contextlib.contextmanager
def recording_states() -> Iterator[StateRecorder]:
    RECURRENT.recurrence = recorder = StateRecorder()
    try:
        yield recorder
    finally:
        RECURRENT.recurrence = None


def replace_recurrent_functions(model: Any) -> None:
    for name in {type(module).__module__ for module in model.modules()}:
        _replace_in(name)


def _convolution_example(random: _Random) -> _Arguments:
    layer = nn.Conv1d(_WIDTH, _WIDTH, _TAPS, groups=_WIDTH, device="meta")
    # Assigning a parameter would run the hook that builds a model without weights.
    vars(layer).update(weight=random(_WIDTH, 1, _TAPS), bias=random(_WIDTH))
    return (layer, random(1, _WIDTH, _TOKENS), None, 0), {"activation": "silu"}


def _delta_rule_example(random: _Random, decays: tuple[int, ...] = ()) -> _Arguments:
    query, key, value = (random(1, _TOKENS, _HEADS, _WIDTH) for _ in range(3))
    gates = {"g": -random(1, _TOKENS, _HEADS, *decays).exp(), "beta": random(1, _TOKENS, _HEADS).sigmoid()}
    return (query, key, value), gates | {"use_qk_l2norm_in_kernel": True}


def _mamba2_example(random: _Random) -> _Arguments:
    inputs = random(1, _TOKENS, _HEADS, _WIDTH), random(1, _TOKENS, _HEADS), -random(_HEADS).exp()
    options = {"D": random(_HEADS), "dt_bias": random(_HEADS), "dt_softplus": True, "dt_limit": (0.3, 1.5)}
    return (*inputs, *random(2, 1, _TOKENS, _GROUPS, _WIDTH)), options | {"chunk_size": 4}


def _mamba_example(random: _Random) -> _Arguments:
    values, steps, gates = random(3, 1, _HEADS, _TOKENS)
    options = {"D": random(_HEADS), "z": gates, "delta_bias": random(_HEADS), "delta_softplus": True}
    return (values, steps, -random(_HEADS, _WIDTH).exp(), *random(2, 1, _WIDTH, _TOKENS)), options


_REPLACEMENTS: dict[str, tuple[Callable[..., Any], Callable[[_Random], _Arguments]]] = {
    "causal_conv1d_forward": (functions.causal_convolution, _convolution_example),
    "torch_chunk_gated_delta_rule": (functions.gated_delta_rule, _delta_rule_example),
    "chunk_kimi_delta_attention": (
        functions.gated_delta_rule,
        partial(_delta_rule_example, decays=(_WIDTH,)),
    ),
    "mamba_selective_scan": (functions.selective_scan, _mamba_example),
    "mamba2_chunk_scan": (functions.mamba2_scan, _mamba2_example),
}


@cache
def _replace_in(module_name: str) -> None:
    module = vars(sys.modules[module_name])
    for name, (replacement, example) in _REPLACEMENTS.items():
        with torch.device("cpu"), torch.no_grad():
            if name in module and _computes_the_same(module[name], replacement, example):
                module[name] = functions.when_bound(replacement, module[name])


def _computes_the_same(
    stock: Any, replacement: Callable[..., Any], example: Callable[[_Random], _Arguments]
) -> bool:
    generator, recorder, bucket = (
        torch.Generator().manual_seed(0),
        StateRecorder(),
        Bucket("prefill", _TOKENS),
    )
    args, kwargs = example(lambda *size: torch.randn(size, generator=generator, dtype=torch.float32))
    replacement(recorder, *args, **kwargs)
    chunk = Chunk(request_id=0, slot=0, start=0, token_ids=(0,) * _TOKENS, block_tables=())
    arrays = StateLayout(recorder.states, 0).build(bucket, [chunk])
    pools = [torch.zeros(SPARE_STATES, *state.shape, dtype=torch.float32) for state in recorder.states]
    recurrence = PooledRecurrence(pools, {name: torch.from_numpy(each) for name, each in arrays.items()})
    try:
        results = stock(*args, **kwargs), replacement(recurrence, *args, **kwargs)
        wanted, found = (each[0] if isinstance(each, tuple) else each for each in results)
        return _named(stock) <= _named(replacement) and torch.allclose(found, wanted, _TOLERANCE, _TOLERANCE)
    except Exception:  # a function that computes something else can also fail in any way
        return False


def _named(function: Any) -> set[str]:
    parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
    return {each.name for each in parameters if each.kind is not each.VAR_KEYWORD}
