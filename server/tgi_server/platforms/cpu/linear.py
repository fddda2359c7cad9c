"""The CPU's linear layers, whose weights are repacked at load time for the kernel that reads them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from tgi_server.layers.linear import RepackedLinear, frozen
from tgi_server.platforms.cpu import operators
from tgi_server.platforms.cpu.native import PANEL, STRIP

_PANELS_PER_CHUNK = 32


class KernelLinear(RepackedLinear):
    """A linear layer that runs on the C++ kernels, which tell its format from its tensors."""

    inputs: int
    outputs: int
    panels: Tensor
    scales: Tensor | None
    bias: Tensor | None
    groups: Tensor | None  # InputGroups in kernels/kernels.h

    def tensors(self) -> tuple[Tensor | None, ...]:
        return self.panels, self.scales, self.bias, self.groups

    def multiply(self, inputs: Tensor) -> Tensor:
        return operators.linear(inputs, *self.tensors(), self.inputs, self.outputs)


class NativeLinear(KernelLinear):
    """A linear layer whose weight keeps its width, and is packed into panels.

    A bfloat16 weight is stored as float16, which converts to float32 in fewer instructions, with a
    power-of-two scale for each output channel. That is exact for every value within a factor of 2**31 of its
    channel's largest. With `rounds_inputs` it stays bfloat16, and so do the inputs of its products.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, rounds_inputs: bool = False) -> None:
        super().__init__()
        (self.outputs, self.inputs), self.groups, scales = weight.shape, None, None
        if weight.dtype == torch.bfloat16 and not rounds_inputs:
            scales = torch.exp2((_row_absmax(weight).frexp().exponent - 15).clamp(min=-126).float())
            weight = _scale_and_convert(weight, scales, torch.float16, lambda rows: rows)
        self.panels = _pack_pairs(weight) if weight.dtype == torch.bfloat16 else _pack_panels(weight)
        self.scales, self.bias = pad_channels(scales), pad_channels(bias)

    def unpack(self) -> Tensor:
        weight = self._by_word().transpose(1, 2).flatten(2).flatten(0, 1)[:, : self.inputs]
        return (weight if self.scales is None else weight * self.scales[:, None])[: self.outputs]

    def backward_input(self, gradient: Tensor) -> Tensor:
        """Returns the gradient of the input. It converts a few panels at a time, to stay in the CPU cache."""
        rows = gradient.reshape(-1, self.outputs)
        rows = rows if self.scales is None else rows * self.scales[: self.outputs]
        by_word = self._by_word()
        converted = rows.new_empty(by_word.shape[1], by_word.shape[3], _PANELS_PER_CHUNK, PANEL)
        weights, total = converted.flatten(2).flatten(0, 1), rows.new_zeros(len(rows), self.inputs)
        for panels, part in zip(
            by_word.split(_PANELS_PER_CHUNK), rows.split(_PANELS_PER_CHUNK * PANEL, 1), strict=True
        ):
            converted[:, :, : len(panels)] = panels.permute(1, 3, 0, 2)
            total.addmm_(part, weights[: self.inputs, : part.shape[1]].T)
        return total.view(*gradient.shape[:-1], -1)

    def _by_word(self) -> Tensor:
        """Returns the weight as [panels, words of inputs, PANEL, inputs in a word]."""
        return self.panels.unflatten(2, (PANEL, -1))


class Int8Linear(KernelLinear):
    """A linear layer with int8 weights and a scale for each output channel.

    The kernel quantizes each input row to int16 with its own scale, so other tokens in the batch cannot
    affect a token's result.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        (self.outputs, self.inputs), self.groups = weight.shape, None
        codes, scales = round_to_int8(weight)
        self.panels, self.scales, self.bias = _pack_pairs(codes), pad_channels(scales), pad_channels(bias)

    def unpack(self) -> Tensor:
        assert self.scales is not None
        codes = self.panels.unflatten(2, (PANEL, 2)).transpose(1, 2).reshape(len(self.scales), -1)
        return (codes * self.scales[:, None])[: self.outputs, : self.inputs]


def grouped_linear(layers: Sequence[nn.Module], inputs: Tensor, expert_ids: Tensor) -> Tensor | None:
    """Applies to each token the layers that `expert_ids`, [tokens, top_k], names for it.

    The layers have one size and one dtype. `inputs` is [tokens, inputs] or [tokens, top_k, inputs], and the
    result is [tokens, top_k, outputs]. An id that names no layer gives zeros. Returns None if a gradient is
    needed, or unless the kernel can read all the layers alike.
    """
    packed = [layer for layer in layers if isinstance(layer, KernelLinear)]
    if inputs.requires_grad or len(packed) < len(layers):
        return None
    if len({(layer.panels.dtype, layer.inputs, layer.outputs) for layer in packed}) > 1:
        return None
    by_kind = zip(*[layer.tensors() for layer in packed], strict=True)
    tensors = [[each for each in kind if each is not None] for kind in by_kind]
    if any(len(kind) not in (0, len(packed)) for kind in tensors):
        return None
    return operators.grouped_linear(inputs, expert_ids, *tensors, packed[0].inputs, packed[0].outputs)


def round_to_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Returns a weight's int8 codes, and a scale for each output channel."""
    scales = (_row_absmax(weight) / 127).clamp(min=1e-30)
    return _scale_and_convert(weight, scales, torch.int8, torch.round), scales


def _row_absmax(weight: Tensor) -> Tensor:
    return torch.maximum(weight.amax(1), -weight.amin(1)).float()


def _scale_and_convert(
    weight: Tensor, scales: Tensor, dtype: torch.dtype, rounding: Callable[[Tensor], Tensor]
) -> Tensor:
    """Divides each row by its scale and converts it to `dtype`.

    It works in chunks, because a float32 copy of the LM head would be the process's peak memory use.
    """
    codes = torch.empty(weight.shape, dtype=dtype)
    for rows, chunk_codes, chunk_scales in zip(
        *(each.split(128) for each in (weight, codes, scales)), strict=True
    ):
        chunk_codes.copy_(rounding(rows / chunk_scales[:, None]))
    return codes


def _pack_panels(weight: Tensor) -> Tensor:
    """Packs a weight as [panels, inputs, PANEL], padded to whole strips, without a temporary copy."""
    outputs, inputs = weight.shape
    panels = weight.new_zeros((outputs + -outputs % STRIP) // PANEL, inputs, PANEL)
    rows, (full_panels, rest) = panels.transpose(1, 2), divmod(outputs, PANEL)
    rows[:full_panels] = weight[: full_panels * PANEL].unflatten(0, (full_panels, PANEL))
    if rest:
        rows[full_panels, :rest] = weight[full_panels * PANEL :]
    return frozen(panels)


def _pack_pairs(weight: Tensor) -> Tensor:
    """Packs a weight as [panels, pairs of inputs, 2 * PANEL], with the two of a pair side by side."""
    if weight.shape[1] % 2 or weight.storage_offset() % 2:
        weight = functional.pad(weight, (0, weight.shape[1] % 2))
    words = weight.contiguous().flatten().view(torch.int16 if weight.itemsize == 1 else torch.int32)
    return frozen(_pack_panels(words.view(len(weight), -1)).view(weight.dtype))


def pad_channels(vector: Tensor | None) -> Tensor | None:
    """Pads a per-channel vector to whole strips, in float32."""
    return None if vector is None else frozen(functional.pad(vector.float(), (0, -len(vector) % STRIP)))


class OneDnnLinear(RepackedLinear):
    """A linear layer in oneDNN's packed format, for when the C++ kernels are unavailable.

    It uses float32, because torch's 16-bit kernels are slow without hardware support.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.float(), None)
        self.bias = None if bias is None else frozen(bias.float())

    def multiply(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(inputs, self.packed, self.bias, "none", [], "")

    def unpack(self) -> Tensor:
        return self.packed.to_dense()
