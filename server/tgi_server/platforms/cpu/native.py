"""The ctypes bindings of the C++ kernels. The argument structures mirror kernels/kernels.h."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, Structure, c_float, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from tgi_server.planner.specs import CACHE_SCALE_BYTES
from tgi_server.platforms.cpu import tiles

PANEL = 16  # the output channels in one panel of a packed weight
STRIP = 4 * PANEL  # the output channels that one thread computes at a time
# The dtypes of packed tensors, in the order of Dtype in kernels/kernels.h. The last two hold INT4 and FP4.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int8, torch.float8_e4m3fn, torch.float8_e5m2)
DTYPE_CODES = {dtype: code for code, dtype in enumerate((*_DTYPES, torch.int32, torch.uint8))}

_kernels: Any = None


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _Linear(Structure):
    _fields_ = (
        *_fields(c_void_p, "input output panels scales bias groups workspace"),
        *_fields(c_int64, "input_stride output_stride inputs outputs dtype"),
    )


class _GroupedLinear(Structure):
    _fields_ = (
        *_fields(c_void_p, "input expert_ids output"),
        ("weights", POINTER(c_void_p)),
        *_fields(c_int64, "input_stride ids_stride output_stride choice_stride"),
        *_fields(c_int64, "experts top_k inputs outputs dtype"),
    )


class _Lora(Structure):
    _fields_ = (
        *_fields(c_void_p, "base input output lora_a lora_b ranks slots"),
        *_fields(c_int64, "base_stride input_stride output_stride inputs outputs max_rank"),
    )


class _Heads(Structure):
    _fields_ = (("data", c_void_p), *_fields(c_int64, "token_stride head_stride"))


class PagedMetadata(Structure):
    """Pointers to the attention inputs that change with every step."""

    _fields_ = _fields(c_void_p, "block_table table_starts positions")


class _Attention(Structure):
    _fields_ = (
        *_fields(_Heads, "query key value output"),
        *_fields(c_void_p, "keys values sinks alibi_slopes key_weight value_weight"),
        ("metadata", POINTER(PagedMetadata)),
        *_fields(c_int64, "heads kv_heads head_dim rank key_dim value_dim block_size window is_chunked"),
        *_fields(c_int64, "dtype weight_dtype"),
        *_fields(c_float, "scale softcap"),
    )


def load(library: Path) -> None:
    """Loads the compiled library. torch must be imported first, so that both share one OpenMP pool."""
    global _kernels
    kernels: Any = ctypes.CDLL(str(library))
    kernels.tgi_linear.argtypes = [POINTER(_Linear), c_int64, c_int64]
    kernels.tgi_attention.argtypes = [POINTER(_Attention), c_int64, c_int64]
    kernels.tgi_replay.argtypes = [c_void_p, c_int64] * 2 + [c_int64, c_void_p, c_int64, c_int64]
    kernels.tgi_linear.restype = kernels.tgi_attention.restype = kernels.tgi_replay.restype = None
    kernels.tgi_lora.argtypes, kernels.tgi_lora.restype = [POINTER(_Lora), c_int64, c_int64], None
    kernels.tgi_grouped_linear.argtypes = [POINTER(_GroupedLinear), c_int64, c_int64]
    kernels.tgi_grouped_linear.restype = None
    kernels.tgi_choose_greedily.argtypes = [c_void_p, *[c_int64] * 3, c_void_p, c_void_p, c_int64]
    kernels.tgi_choose_greedily.restype = None
    kernels.tgi_prepared_stride.argtypes, kernels.tgi_prepared_stride.restype = [POINTER(_Linear)], c_int64
    tiles.settle(kernels, library.with_suffix(".tiles"))
    _kernels = kernels


def has_fast_bfloat16() -> bool:
    return bool(_kernels.tgi_has_fast_bfloat16())


def has_vnni() -> bool:
    return bool(_kernels.tgi_has_vnni())


def share_workspace(linears: Sequence[Structure], rows: int) -> Tensor:
    """Gives linear kernels one buffer for their converted input rows, which the caller must keep alive."""
    workspace = torch.empty(rows, max(map(_kernels.tgi_prepared_stride, linears), default=0))
    for arguments in linears:
        arguments.workspace = workspace.data_ptr()
    return workspace


def linear_arguments(inputs: Tensor, weights: Sequence[Any], output: Tensor) -> Structure:
    """Builds the linear kernel's arguments, which still need `share_workspace`.

    `inputs` and `output` are matrices. `weights` holds the panels, the scales, the bias and the groups.
    """
    tensors, panels = (inputs, output, *weights, None), weights[0]
    return _Linear(
        *(None if tensor is None else tensor.data_ptr() for tensor in tensors),
        *(inputs.stride(0), output.stride(0), inputs.shape[1], output.shape[1], DTYPE_CODES[panels.dtype]),
    )


def grouped_linear_arguments(
    matrices: Sequence[Tensor], weights: Sequence[Sequence[Tensor]], inputs: int
) -> Structure:
    """Builds the grouped linear kernel's arguments.

    `matrices` holds the input, the expert ids and the output, in float32 and with one row for each token.
    `weights` holds the experts' panels, scales, biases and groups. All lists but the first may be empty.
    """
    rows, expert_ids, output = matrices
    panels, top_k = weights[0], expert_ids.shape[1]
    table = (c_void_p * (len(panels) * len(weights)))()
    for column, tensors in enumerate(weights):
        if tensors:
            table[column :: len(weights)] = [tensor.data_ptr() for tensor in tensors]
    return _GroupedLinear(
        *(matrix.data_ptr() for matrix in matrices),
        table,
        *(matrix.stride(0) for matrix in matrices),
        0 if rows.shape[1] == inputs else inputs,
        *(len(panels), top_k, inputs, output.shape[1] // top_k, DTYPE_CODES[panels[0].dtype]),
    )


def attention_arguments(
    heads: Sequence[Tensor],
    keys: Tensor,
    values: Tensor | None,
    metadata: PagedMetadata,
    scale: float,
    window: int,
    softcap: float = 0,
    is_chunked: bool = False,
    fp8_code: int = 0,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    key_weight: Tensor | None = None,
    value_weight: Tensor | None = None,
) -> Structure:
    """Builds the attention kernel's arguments.

    `heads` holds the query, key, value and output, each of shape [tokens, heads, head_dim]. Latent
    attention has no `values`, and has the two weights. An FP8 cache is stored as bytes, and
    `fp8_code` is its dtype's code.
    """
    _, kv_heads, block_size, head_dim = keys.shape
    head_dim -= CACHE_SCALE_BYTES * (keys.element_size() == 1)
    rank = key_dim = weight_dtype = 0
    if values is None:
        if key_weight is None or value_weight is None or key_weight.dtype != value_weight.dtype:
            raise TypeError("Latent attention needs both of its weights, in one dtype")
        rank, key_dim, weight_dtype = (
            value_weight.shape[2],
            key_weight.shape[2],
            DTYPE_CODES[key_weight.dtype],
        )
    for each in (sinks, alibi_slopes):
        if each is not None and (each.dtype, each.shape, each.stride()) != (
            torch.float32,
            heads[0].shape[1:2],
            (1,),
        ):
            raise TypeError(f"Expected a float32 value for each head, got {each.dtype} {tuple(each.shape)}")
    return _Attention(
        *(_Heads(tensor.data_ptr(), *tensor.stride()[:2]) for tensor in heads),
        *(
            None if each is None else each.data_ptr()
            for each in (keys, values, sinks, alibi_slopes, key_weight, value_weight)
        ),
        ctypes.pointer(metadata),
        *(heads[0].shape[1], kv_heads, head_dim, rank, key_dim, heads[3].shape[2]),
        *(block_size, window, is_chunked, fp8_code or DTYPE_CODES[keys.dtype], weight_dtype),
        *(scale, softcap),
    )


def lora_arguments(matrices: Sequence[Tensor], slots: Sequence[Tensor]) -> Structure:
    """Builds the LoRA kernel's arguments.

    `matrices` holds the base output, the input and the output. `slots` holds lora_a, lora_b, each slot's rank
    and each token's slot.
    """
    lora_a, lora_b, _, _ = slots
    return _Lora(
        *(tensor.data_ptr() for tensor in (*matrices, *slots)),
        *(matrix.stride(0) for matrix in matrices),
        *(lora_a.shape[2], lora_b.shape[2], lora_a.shape[1]),
    )


def lora(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_lora(arguments, tokens, torch.get_num_threads())


def linear(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_linear(arguments, tokens, torch.get_num_threads())


def grouped_linear(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_grouped_linear(arguments, tokens, torch.get_num_threads())


def attention(arguments: Structure, tokens: int) -> None:
    _kernels.tgi_attention(arguments, tokens, torch.get_num_threads())


def choose_greedily(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the log-probabilities and each row's most likely token, for a matrix of float32 logits."""
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    rows, size = logits.shape
    logprobs, token_ids = torch.empty(rows, size, dtype=torch.float32), torch.empty(rows, dtype=torch.int64)
    _kernels.tgi_choose_greedily(
        *(logits.data_ptr(), logits.stride(0), size, rows),
        *(logprobs.data_ptr(), token_ids.data_ptr(), torch.get_num_threads()),
    )
    return logprobs, token_ids


def replay(stages: NDArray[Any], frames: Tensor, constants: Tensor, scratch_size: int) -> None:
    """Runs recorded stages for every row of `frames`, in one OpenMP parallel region."""
    _kernels.tgi_replay(
        *(stages.ctypes.data, len(stages), frames.data_ptr(), frames.stride(0), len(frames)),
        *(constants.data_ptr(), scratch_size, torch.get_num_threads()),
    )
