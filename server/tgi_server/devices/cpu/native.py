"""The compiled kernels as torch operators, so that torch.compile can place them in its graphs."""

import ctypes
from ctypes import c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

PANEL = 16
STRIP = 4 * PANEL
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}

_kernels: Any = None

_OPERATORS = torch.library.Library("tgi_cpu", "DEF")
_OPERATORS.define("linear(Tensor input, Tensor panels, Tensor? bias, int outputs) -> Tensor")
_OPERATORS.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!) values, "
    "Tensor tables, Tensor table_starts, Tensor positions, float scale, int window) -> Tensor"
)


def load(library: Path) -> None:
    """After torch, so that the kernels share its OpenMP threads."""
    global _kernels
    kernels: Any = ctypes.CDLL(str(library))
    kernels.tgi_linear.argtypes = [c_void_p] * 4 + [c_int64] * 5
    kernels.tgi_attention.argtypes = (
        [c_void_p, c_int64, c_int64] * 3 + [c_void_p] * 6 + [c_int64] * 8 + [c_float]
    )
    kernels.tgi_linear.restype = kernels.tgi_attention.restype = None
    _kernels = kernels


def _linear_output(inputs: Tensor, panels: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], outputs))


def _linear(inputs: Tensor, panels: Tensor, bias: Tensor | None, outputs: int) -> Tensor:
    width = inputs.shape[-1]
    if inputs.dtype != torch.float32 or width != panels.shape[1]:
        raise TypeError(f"Expected float32 rows of {panels.shape[1]}, got {inputs.dtype} rows of {width}")
    inputs = inputs.contiguous()
    output = _linear_output(inputs, panels, bias, outputs)
    _kernels.tgi_linear(
        inputs.data_ptr(),
        panels.data_ptr(),
        None if bias is None else bias.data_ptr(),
        output.data_ptr(),
        inputs.numel() // width,
        width,
        outputs,
        DTYPE_CODES[panels.dtype],
        torch.get_num_threads(),
    )
    return output


def _attention_output(query: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    keys: Tensor,
    values: Tensor,
    tables: Tensor,
    table_starts: Tensor,
    positions: Tensor,
    scale: float,
    window: int,
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype == torch.float32:
        raise TypeError(f"Expected float32 heads, got {query.dtype}, {key.dtype} and {value.dtype}")
    heads = [tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    output = _attention_output(query)
    tokens, query_heads, head_dim = query.shape
    _, kv_heads, block_size, _ = values.shape
    _kernels.tgi_attention(
        *(argument for tensor in heads for argument in (tensor.data_ptr(), *tensor.stride()[:2])),
        keys.data_ptr(),
        values.data_ptr(),
        tables.data_ptr(),
        table_starts.data_ptr(),
        positions.data_ptr(),
        output.data_ptr(),
        tokens,
        query_heads,
        kv_heads,
        head_dim,
        block_size,
        window,
        DTYPE_CODES[keys.dtype],
        torch.get_num_threads(),
        scale,
    )
    return output


_OPERATORS.impl("linear", _linear, "CPU")
_OPERATORS.impl("attention", _attention, "CPU")
torch.library.register_fake("tgi_cpu::linear", _linear_output, lib=_OPERATORS)
torch.library.register_fake("tgi_cpu::attention", _attention_output, lib=_OPERATORS)
