"""The compiled kernels: their arguments, as in kernels/kernels.h, and their entry points."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

PANEL = 16
STRIP = 4 * PANEL
DTYPE_CODES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}

_kernels: Any = None


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Linear(Structure):
    _fields_ = (
        *_fields(c_void_p, "input output panels scales bias workspace"),
        *_fields(c_int64, "input_stride output_stride inputs outputs dtype"),
    )


class _Lora(Structure):
    _fields_ = (
        *_fields(c_void_p, "base input output down up ranks slots"),
        *_fields(c_int64, "base_stride input_stride output_stride inputs outputs most_rank"),
    )


class _Heads(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "token_stride head_stride"))


class Places(Structure):
    _fields_ = _fields(c_void_p, "tables table_starts positions")


class _Attention(Structure):
    _fields_ = (
        *_fields(_Heads, "query key value output"),
        *_fields(c_void_p, "keys values"),
        ("places", POINTER(Places)),
        *_fields(c_int64, "heads kv_heads head_dim block_size window dtype"),
        *_fields(c_float, "scale softcap"),
    )


def load(library: Path) -> None:
    """After torch, so that the kernels share its OpenMP threads."""
    global _kernels
    kernels: Any = ctypes.CDLL(str(library))
    kernels.tgi_linear.argtypes = [POINTER(_Linear), c_int64, c_int64]
    kernels.tgi_attention.argtypes = [POINTER(_Attention), c_int64, c_int64]
    kernels.tgi_replay.argtypes = [c_void_p, c_int64] * 2 + [c_int64, c_void_p, c_int64, c_int64]
    kernels.tgi_linear.restype = kernels.tgi_attention.restype = kernels.tgi_replay.restype = None
    kernels.tgi_lora.argtypes, kernels.tgi_lora.restype = [POINTER(_Lora), c_int64, c_int64], None
    _kernels = kernels


def linear_workspace(rows: int, inputs: int) -> Tensor:
    return torch.empty(rows, (inputs + 1) // 2 + PANEL)


def linear_arguments(
    inputs: Tensor,
    panels: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    output: Tensor,
    workspace: Tensor,
) -> Structure:
    """`inputs` and `output` are matrices. `scales` and `bias` fill whole strips."""
    tensors = (inputs, output, panels, scales, bias, workspace)
    return _Linear(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(inputs.stride(0), output.stride(0), inputs.shape[1], output.shape[1], DTYPE_CODES[panels.dtype]),
    )


def attention_arguments(
    heads: Sequence[Tensor],
    keys: Tensor,
    values: Tensor,
    places: Places,
    scale: float,
    window: int,
    softcap: float = 0,
) -> Structure:
    """`heads` are the query, key, value and output, each [tokens, heads, head_dim]."""
    _, kv_heads, block_size, head_dim = values.shape
    return _Attention(
        *(_Heads(tensor.data_ptr(), *tensor.stride()[:2]) for tensor in heads),
        *(keys.data_ptr(), values.data_ptr(), ctypes.pointer(places)),
        *(heads[0].shape[1], kv_heads, head_dim, block_size, window, DTYPE_CODES[keys.dtype], scale, softcap),
    )


def lora_arguments(matrices: Sequence[Tensor], slots: Sequence[Tensor]) -> Structure:
    """The base, the input and the output; and the two factors, the ranks and the tokens' slots."""
    down, up, _, _ = slots
    return _Lora(
        *(tensor.data_ptr() for tensor in (*matrices, *slots)),
        *(matrix.stride(0) for matrix in matrices),
        *(down.shape[2], up.shape[2], down.shape[1]),
    )


def lora(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_lora(arguments, tokens, torch.get_num_threads())


def linear(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_linear(arguments, tokens, torch.get_num_threads())


def attention(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_attention(arguments, tokens, torch.get_num_threads())


def replay(stages: NDArray[Any], frames: Tensor, constants: Tensor, scratch_size: int) -> None:
    _kernels.tgi_replay(
        *(stages.ctypes.data, len(stages), frames.data_ptr(), frames.stride(0), len(frames)),
        *(constants.data_ptr(), scratch_size, torch.get_num_threads()),
    )
