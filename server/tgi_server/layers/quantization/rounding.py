"""Makes quantized weights without a checkpoint's codes: by rounding plain ones, or at random."""

import torch
from torch import Tensor
from torch.nn import functional

from tgi_server.layers.quantization.weight import QuantizedWeight, group_indices
from tgi_server.planner.specs import WeightFormat

_LARGEST_CODE = 15
_CHUNK_VALUES = 2**16  # a chunk's temporaries stay in the processor's cache
# The numbers of steps that a group's range is tried with. More than 15 clip its ends.
_STEP_COUNTS = (14.5, 15.0, 15.5, 16.0, 16.6)
# For random weights: the largest code, and a scale that gives them a deviation of about 0.02.
_RANDOM = {"int4": (15, 2**-8), "int8": (255, 2**-12), "fp4": (15, 2**-7), "fp8": (255, 2**-11)}


def round_to_int4(weight: Tensor, group_size: int) -> QuantizedWeight:
    """Rounds each group of inputs with the scale and zero point, of several, that err the least."""
    outputs, inputs = weight.shape
    chunks = [
        _round_groups(functional.pad(rows.float(), (0, -inputs % group_size)).view(-1, group_size))
        for rows in weight.split(max(_CHUNK_VALUES // inputs, 1))
    ]
    codes, scales, zeros = (torch.cat(each).view(outputs, -1) for each in zip(*chunks, strict=True))
    return QuantizedWeight("int4", codes[:, :inputs], scales, zeros, group_indices(inputs, group_size))


def _round_groups(groups: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = groups.amin(1, keepdim=True).clamp(max=0), groups.amax(1, keepdim=True).clamp(min=0)
    steps = (high - low).clamp(min=1e-20) / torch.tensor(_STEP_COUNTS)[:, None, None]
    zeros = (_LARGEST_CODE / 2 - (high + low) / 2 / steps).round().clamp(0, _LARGEST_CODE)
    levels = (groups / steps).round_().clamp_(-zeros, _LARGEST_CODE - zeros)
    # Given the levels, least squares gives the best scale, and how much of the group's norm it explains.
    products = (levels * groups).sum(2, keepdim=True)
    scales = products / levels.square().sum(2, keepdim=True).clamp(min=1)
    best = (scales * products).max(0, keepdim=True).indices
    levels, scales, zeros = (each.take_along_dim(best, 0)[0] for each in (levels, scales, zeros))
    return (levels + zeros).to(torch.uint8), scales, zeros.to(torch.uint8)


def random_codes(
    weight_format: WeightFormat, shape: tuple[int, ...], generator: torch.Generator, device: str
) -> QuantizedWeight:
    element, groups = weight_format.element, group_indices(shape[1], weight_format.group_size)
    largest, scale = _RANDOM[element]
    codes = torch.randint(largest + 1, shape, generator=generator, dtype=torch.uint8, device=device)
    scales = torch.full((shape[0], int(groups[-1]) + 1), scale, device=device)
    zeros = torch.full_like(scales, (largest + 1) // 2, dtype=torch.uint8) if "int" in element else None
    # Clearing one bit of an E4M3 exponent leaves no NaN.
    return QuantizedWeight(element, codes & 0xF7, scales, zeros, groups)
