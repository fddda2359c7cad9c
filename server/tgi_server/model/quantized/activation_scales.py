"""AWQ's activation scales.

If an MLP has no gate to fold the scales into, AutoAWQ divides the activation's output by a stored vector.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tgi_server.layers.linear import linear_sizes
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.partition import ModelPartition
from tgi_server.model.weight_source import WeightSource
from tgi_server.protocol.errors import StartupError

_ACTIVATION_NAMES = ("act", "gelu_impl")


class _ScaledActivation(nn.Module):
    def __init__(self, activation: nn.Module, scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.register_buffer("scales", scales, persistent=False)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs) / self.scales


def add_activation_scales(
    model: Any,
    source: WeightSource,
    reader: WeightReader | None,
    partition: ModelPartition,
    dtype: torch.dtype,
) -> None:
    """Wraps each activation that has stored scales.

    The scales are not folded into the next layer's weight, because a LoRA adapter on that layer must see the
    scaled input.
    """
    for name, activation in list(model.named_modules()):
        block, _, attribute = name.rpartition(".")
        if (
            reader is None
            or attribute not in _ACTIVATION_NAMES
            or not (stored := source.stored_name(f"{name}.scales"))
        ):
            continue
        scales, sizes = reader.read(stored), linear_sizes(model.get_submodule(block))
        input_layer = next(
            (layer for layer, (outputs, _) in sizes.items() if (outputs,) == scales.shape), None
        )
        if input_layer is None:
            raise StartupError(
                f"{stored} is {tuple(scales.shape)} in the weights, and no layer before it has that many "
                "outputs: they do not belong with this config.json."
            )
        if (tensor_slice := partition.tensor_slice(f"{block}.{input_layer}.weight")) is not None:
            scales = tensor_slice.take(scales, 0)
        model.set_submodule(name, _ScaledActivation(activation, scales.to(dtype, copy=True)))
