"""Registers the C++ kernels as torch operators, so that torch.compile and the recorder can trace them."""

from typing import Any

import torch
from torch import Tensor

from tgi_server.platforms.cpu import native

_OPERATORS = torch.library.Library("tgi_cpu", "DEF")
_OPERATORS.define(
    "linear(Tensor input, Tensor panels, Tensor? scales, Tensor? bias, Tensor? groups, int inputs, "
    "int outputs) -> Tensor"
)
_OPERATORS.define(
    "grouped_linear(Tensor input, Tensor expert_ids, Tensor[] panels, Tensor[] scales, Tensor[] biases, "
    "Tensor[] groups, int inputs, int outputs) -> Tensor"
)
_OPERATORS.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor(a!) keys, Tensor(b!)? values, "
    "Tensor block_table, Tensor table_starts, Tensor positions, "
    "float scale, int window, float softcap=0, bool is_chunked=False, int fp8_code=0, "
    "Tensor? sinks=None, Tensor? alibi_slopes=None, Tensor? key_weight=None, Tensor? value_weight=None) "
    "-> Tensor"
)
_OPERATORS.define(
    "lora(Tensor base, Tensor input, Tensor lora_a, Tensor lora_b, Tensor ranks, Tensor slots) -> Tensor"
)


def _linear_output(inputs: Tensor, *others: Any) -> Tensor:
    return inputs.new_empty((*inputs.shape[:-1], others[-1]))


def _check_inputs(inputs: Tensor, width: int) -> None:
    if inputs.dtype != torch.float32 or inputs.shape[-1] != width:
        raise TypeError(f"{inputs.dtype} rows of {inputs.shape[-1]} do not match a weight of {width} inputs")


def _linear(inputs: Tensor, *others: Any) -> Tensor:
    *weights, width, outputs = others
    _check_inputs(inputs, width)
    rows, output = inputs.contiguous().view(-1, width), _linear_output(inputs, outputs)
    arguments = native.linear_arguments(rows, weights, output.view(-1, outputs))
    _workspace = native.share_workspace([arguments], len(rows))
    native.linear(arguments, len(rows))
    return output


def _grouped_linear_output(inputs: Tensor, expert_ids: Tensor, *others: Any) -> Tensor:
    return inputs.new_empty((*expert_ids.shape, others[-1]))


def _grouped_linear(inputs: Tensor, expert_ids: Tensor, *others: Any) -> Tensor:
    *weights, width, outputs = others
    _check_inputs(inputs, width)
    if expert_ids.dim() != 2 or inputs.shape[:-1] not in (expert_ids.shape, expert_ids.shape[:1]):
        raise TypeError(f"Inputs of {tuple(inputs.shape)} do not match ids of {tuple(expert_ids.shape)}")
    output = _grouped_linear_output(inputs, expert_ids, outputs)
    matrices = [tensor.contiguous().flatten(1) for tensor in (inputs, expert_ids.float(), output)]
    native.grouped_linear(native.grouped_linear_arguments(matrices, weights, inputs.shape[-1]), len(output))
    return output


def _empty_like_first(first: Tensor, *_: Any) -> Tensor:
    return first.new_empty(first.shape)


def _lora(base: Tensor, inputs: Tensor, *slots: Tensor) -> Tensor:
    output = _empty_like_first(base)
    matrices = [tensor.contiguous().view(-1, tensor.shape[-1]) for tensor in (base, inputs, output)]
    if not base.dtype == inputs.dtype == torch.float32 or len(matrices[0]) > len(slots[-1]):
        raise TypeError(f"Expected float32, and a slot for each row; got {base.dtype} {tuple(base.shape)}")
    native.lora(native.lora_arguments(matrices, slots), len(matrices[0]))
    return output


def _attention_output(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor | None, *others: Any
) -> Tensor:
    width = query.shape[2] if values is not None else others[-1].shape[1] * native.PANEL
    return query.new_empty((*query.shape[:2], width))


def _attention(
    query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor | None, *others: Any
) -> Tensor:
    if not query.dtype == key.dtype == value.dtype == torch.float32:
        raise TypeError(f"Expected float32 heads, got {query.dtype}, {key.dtype} and {value.dtype}")
    index_tensors, settings = others[:3], others[3:]
    heads = [tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value)]
    output, metadata = (
        _attention_output(query, key, value, keys, values, *others),
        native.PagedMetadata(*(tensor.data_ptr() for tensor in index_tensors)),
    )
    native.attention(
        native.attention_arguments([*heads, output], keys, values, metadata, *settings), len(query)
    )
    return output


_OPERATORS.impl("linear", _linear, "CPU")
_OPERATORS.impl("attention", _attention, "CPU")
torch.library.register_fake("tgi_cpu::linear", _linear_output, lib=_OPERATORS)
torch.library.register_fake("tgi_cpu::attention", _attention_output, lib=_OPERATORS)
_OPERATORS.impl("grouped_linear", _grouped_linear, "CPU")
torch.library.register_fake("tgi_cpu::grouped_linear", _grouped_linear_output, lib=_OPERATORS)
_OPERATORS.impl("lora", _lora, "CPU")
torch.library.register_fake("tgi_cpu::lora", _empty_like_first, lib=_OPERATORS)

linear = torch.ops.tgi_cpu.linear.default
grouped_linear = torch.ops.tgi_cpu.grouped_linear.default
lora = torch.ops.tgi_cpu.lora.default
attention = torch.ops.tgi_cpu.attention.default
