"""An adapter that is given as the model: its terms are added to the base's weights as they load."""

from torch import Tensor

from tgi_server.model.lora.peft_format import Lora
from tgi_server.model.partition import Cut


def merged(lora: Lora, name: str, weight: Tensor, cut: Cut | None) -> Tensor:
    """`weight` is this rank's part of a parameter."""
    if not name.endswith(".weight") or (factors := lora.layers.get(name.removesuffix(".weight"))) is None:
        return weight
    by_axis = [factors.up, factors.down]
    if cut is not None:
        by_axis[cut.axis] = cut.take(by_axis[cut.axis], cut.axis)
    return weight.float().addmm(*by_axis, alpha=factors.scale)
