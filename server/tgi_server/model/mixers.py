"""Recognizes the mixers of recurrent layers, so that tensor parallelism can split them by heads.

transformers' own plans gather a mixer's projections, which leaves each rank with all of its states. A mixer
that is not recognized here stays whole on every rank.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import nn

from tgi_server.layers.tensor_parallel import is_rms_norm
from tgi_server.planner.specs import StateSpec

# The sections of an axis, each as (number of units, unit size). A rank takes whole units of each.
Sections = tuple[tuple[int, int], ...]

OUTPUT_PROJECTION = "out_proj"
NORM = "norm"


class Mixer(NamedTuple):
    """How the tensors and the sizes of one mixer consist of its heads."""

    heads: int  # the units that ranks divide among them
    # The outputs of each linear layer and the first axis of each other tensor, by the name of the layer or
    # of the parameter. For the output projection, these are the inputs.
    tensors: dict[str, Sections]
    sizes: dict[str, Sections]  # the integer attributes that the stock code reads
    state_sizes: tuple[int, ...]  # the convolution's channels, and then the heads of its scan, if any
    has_whole_norm: bool = False  # one norm spans all the heads, so ranks must share its sum of squares
    convolution: str = "conv1d"

    def splits_over(self, tp_size: int) -> bool:
        """Returns whether the heads divide evenly. A section of one unit is replicated."""
        counts = {count for sections in self.tensors.values() for count, _ in sections}
        return not self.heads % tp_size and all(count == 1 or not count % tp_size for count in counts)


def find_mixers(layers: nn.ModuleList, layers_name: str, states: Sequence[StateSpec]) -> dict[str, Mixer]:
    """Returns the known mixers by module name. Each holds all the states of its layer."""
    mixers = {}
    for index in {state.layer for state in states}:
        sizes = tuple(state.split_size for state in states if state.layer == index)
        for name, module in layers[index].named_modules(prefix=f"{layers_name}.{index}"):
            for describe in _LAYOUTS if hasattr(module, OUTPUT_PROJECTION) else ():
                with contextlib.suppress(AttributeError):  # it is not of this kind
                    mixer = describe(module)
                    if mixer and mixer.state_sizes == sizes and _covers(mixer, module):
                        mixers[name] = mixer
    return mixers


def _gated_delta_net(module: Any) -> Mixer:
    """Each key head serves a run of value heads, and the two are split together."""
    heads = module.num_k_heads
    key, value = (heads, module.head_k_dim), (heads, module.value_dim // heads)
    gate = heads, module.num_v_heads // heads
    tensors: dict[str, Sections] = {
        # Qwen3-Next stores the projections of a key head side by side.
        "in_proj_qkvz": ((heads, 2 * key[1] + 2 * value[1]),),
        "in_proj_ba": ((heads, 2 * gate[1]),),
        **dict.fromkeys(("in_proj_qkv", "conv1d"), (key, key, value)),
        **dict.fromkeys(("in_proj_z", OUTPUT_PROJECTION), (value,)),
        **dict.fromkeys(("in_proj_a", "in_proj_b", "dt_bias", "A_log"), (gate,)),
        NORM: ((1, module.head_v_dim),),
    }
    sizes = {"num_k_heads": ((heads, 1),), "num_v_heads": (gate,), "key_dim": (key,), "value_dim": (value,)}
    return Mixer(heads, tensors, {**sizes, "conv_dim": tensors["conv1d"]}, (module.conv_dim, heads * gate[1]))


def _mamba2(module: Any) -> Mixer | None:
    heads, groups = module.num_heads, module.n_groups
    if module.norm.group_size * groups != module.intermediate_size:
        return None
    if groups == 1 and not is_rms_norm(module.norm, is_gated=True):
        return None
    value, key, gate = (heads, module.head_dim), (groups, module.ssm_state_size), (heads, 1)
    tensors: dict[str, Sections] = {
        "in_proj": (value, value, key, key, gate),
        "conv1d": (value, key, key),
        **dict.fromkeys(("dt_bias", "A_log", "D"), (gate,)),
        **dict.fromkeys((NORM, OUTPUT_PROJECTION), (value,)),
    }
    sizes = {"num_heads": (gate,), "n_groups": ((groups, 1),), "intermediate_size": (value,)}
    states = module.conv_dim, heads
    return Mixer(heads, tensors, {**sizes, "conv_dim": tensors["conv1d"]}, states, groups == 1)


def _short_convolution(module: Any) -> Mixer:
    """Every channel is a head of its own, with two gates."""
    width = module.conv.in_channels
    channels = ((width, 1),)
    tensors: dict[str, Sections] = {"in_proj": 3 * channels, "conv": channels, OUTPUT_PROJECTION: channels}
    return Mixer(width, tensors, {}, (width,), convolution="conv")


_LAYOUTS: tuple[Callable[[Any], Mixer | None], ...] = (_gated_delta_net, _mamba2, _short_convolution)


def _covers(mixer: Mixer, module: nn.Module) -> bool:
    """Returns whether the description has each of the module's tensors, at its true size."""
    for name, parameter in module.named_parameters():
        if name != f"{OUTPUT_PROJECTION}.bias":
            owner = name.partition(".")[0]
            size = sum(count * unit for count, unit in mixer.tensors.get(owner, ()))
            if parameter.shape[owner == OUTPUT_PROJECTION] != size:
                return False
    return not list(module.buffers())
