"""Loading as a stream: each weight is read, passed on, packed and placed before the next is read."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.patch import Setting
from tgi_patches.series import apply_series
from tgi_protocol.errors import StartupError
from tgi_server.blueprint import Blueprint
from tgi_server.devices.base import Device
from tgi_server.model.anatomy import build_model
from tgi_server.model.linear import Part, frozen, is_transposed, stand_ins
from tgi_server.model.parts import ModelParts
from tgi_server.model.quantizer import Packer, Quantizer
from tgi_server.model.weight_reader import WeightReader

# (name, tensor) -> tensor, before joining and packing. Linear weights come as [outputs, inputs].
WeightPass = Callable[[str, Tensor], Tensor]


def load_model(
    blueprint: Blueprint, passes: Sequence[WeightPass] = (), quantizer: Quantizer | None = None
) -> ModelParts:
    config, checkpoint, anatomy, device, plan = blueprint
    quantizer = quantizer or device.quantizer
    with _parameters_on_meta():
        model = build_model(checkpoint.model_config, config.trust_remote_code)
    apply_series(model, Setting(plan.limits.max_total_tokens, device.fused_operators()))
    source = _Source(model, checkpoint.weights(), getattr(torch, device.facts.dtype), passes)
    # The head is the largest, and goes first: its temporary copies then add nothing to the peak.
    for group in reversed(anatomy.linear_groups):
        for name in filter(quantizer.wants_stock, group):
            _load_stock_linear(model, name, source)
        if names := tuple(name for name in group if not quantizer.wants_stock(name)):
            _load_linears(model, names, source, quantizer.packer(names) or device.pack_linear)
    _load_the_rest(model, source, device)
    quantizer.finish(model)
    return ModelParts(model, anatomy.layers_name, anatomy.layers_return_tuples)


@contextlib.contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """Buffers stay real: some, such as RoPE's frequencies, are computed and not in the checkpoint."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
        return None if parameter is None or parameter.is_meta else frozen(parameter.to("meta"))

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


class _Source:
    """The checkpoint's tensors, under the model's names."""

    def __init__(
        self, model: Any, reader: WeightReader, dtype: torch.dtype, passes: Sequence[WeightPass]
    ) -> None:
        self._reader = reader
        self._dtype = dtype
        self._passes = passes
        self._prefix = f"{model.base_model_prefix}."
        # A patch may know that checkpoints spell part of a name otherwise.
        self._spelling = getattr(model, "stored_spelling", ("", ""))
        self._parameters = dict(model.named_parameters(remove_duplicate=False))
        self._tied_names = defaultdict(list)
        for name, parameter in self._parameters.items():
            self._tied_names[id(parameter)].append(name)

    def holds(self, parameter: nn.Parameter) -> bool:
        """False for one that has been loaded."""
        return id(parameter) in self._tied_names

    def read(self, name: str, *, transpose: bool = False) -> Tensor:
        parameter = self._parameters[name]
        # A tied weight is stored once, and a checkpoint of the bare base model has no prefix.
        names = [name, *self._tied_names[id(parameter)]]
        names += [other.replace(*self._spelling) for other in names]
        names += [other.removeprefix(self._prefix) for other in names]
        stored = next((other for other in names if other in self._reader), None)
        if stored is None:
            raise StartupError(f"The weights lack {name}: they do not belong with this config.json.")
        tensor = self._reader.read(stored)
        if tensor.shape != parameter.shape:
            raise StartupError(
                f"{stored} is {tuple(tensor.shape)} in the weights, but config.json makes it "
                f"{tuple(parameter.shape)}: they do not belong together."
            )
        tensor = tensor.T if transpose else tensor
        for weight_pass in self._passes:
            tensor = weight_pass(name, tensor)
        return tensor.to(self._dtype)


def _load_stock_linear(model: Any, name: str, source: _Source) -> None:
    module = model.get_submodule(name)
    weight = source.read(f"{name}.weight", transpose=is_transposed(module))
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = frozen(weight.contiguous())
    if module.bias is not None:
        layer.bias = frozen(source.read(f"{name}.bias"))
    model.set_submodule(name, layer)


def _load_linears(model: Any, names: tuple[str, ...], source: _Source, pack: Packer) -> None:
    modules = {name: model.get_submodule(name) for name in names}
    weights = [source.read(f"{name}.weight", transpose=is_transposed(modules[name])) for name in names]
    sizes = [len(weight) for weight in weights]
    bias = None
    if any(module.bias is not None for module in modules.values()):
        bias = torch.cat(
            [
                weight.new_zeros(len(weight)) if modules[name].bias is None else source.read(f"{name}.bias")
                for name, weight in zip(names, weights, strict=True)
            ]
        )
    layer = pack(torch.cat(weights), bias)
    layer.parts = tuple(map(Part, names, accumulate(sizes, initial=0), sizes))
    for name, module in stand_ins(layer).items():
        model.set_submodule(name, module)


def _load_the_rest(model: Any, source: _Source, device: Device) -> None:
    activation_dtype = getattr(torch, device.facts.activation_dtype)
    for module_name, module in model.named_modules():
        is_table = isinstance(module, nn.Embedding)
        for name, parameter in list(module.named_parameters(recurse=False)):
            if source.holds(parameter):
                tensor = source.read(f"{module_name}.{name}".lstrip("."))
                dtype = tensor.dtype if is_table else activation_dtype
                setattr(module, name, frozen(tensor.to(device.torch_device, dtype, copy=True)))
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device.torch_device))
        if is_table and module.weight.dtype != activation_dtype:
            module.register_forward_hook(lambda _module, _args, rows: rows.to(activation_dtype))
