"""Loading as a stream: each weight is read, passed on, packed and placed before the next is read."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from tgi_patches.patch import Setting
from tgi_patches.series import apply_series
from tgi_protocol.errors import StartupError
from tgi_server.adapters.merging import merged
from tgi_server.adapters.peft_format import Lora
from tgi_server.adapters.sources import read_at_start
from tgi_server.blueprint import Blueprint
from tgi_server.devices.base import Device
from tgi_server.model.anatomy import build_model
from tgi_server.model.linear import Part, frozen, is_transposed, stand_ins
from tgi_server.model.parts import ModelParts
from tgi_server.model.quantizer import Packer, Quantizer
from tgi_server.model.share import WHOLE, Share
from tgi_server.model.weight_reader import WeightReader


def load_model(blueprint: Blueprint, share: Share = WHOLE, quantizer: Quantizer | None = None) -> ModelParts:
    config, checkpoint, anatomy, device, plan = blueprint
    quantizer = quantizer or device.quantizer
    with _parameters_on_meta():
        model = build_model(checkpoint.model_config, config.trust_remote_code)
    apply_series(model, Setting(plan.limits.max_total_tokens, device.fused_operators()))
    files = checkpoint.merged_adapter
    merge = None if files is None else read_at_start(config.model_id, files, anatomy.facts)
    source = _Source(model, checkpoint.weights(), getattr(torch, device.facts.dtype), share, merge)
    share.strip(model)
    # The head and the embedding are the largest, and go first: their temporary copies then raise no peak.
    for group in reversed([group for group in anatomy.linear_groups if share.holds(group[0])]):
        if group[0].startswith(anatomy.layers_name):
            _load_parameters(model.get_submodule(anatomy.table_name), anatomy.table_name, source, device)
        for name in filter(quantizer.wants_stock, group):
            _load_stock_linear(model, name, source)
        if names := tuple(name for name in group if not quantizer.wants_stock(name)):
            _load_linears(model, names, source, quantizer.packer(names) or device.pack_linear)
    _load_the_rest(model, source, device)
    quantizer.finish(model)
    return share.take_apart(model, anatomy)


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
        self, model: Any, reader: WeightReader, dtype: torch.dtype, share: Share, merge: Lora | None
    ) -> None:
        self._reader = reader
        self._dtype = dtype
        self._share = share
        self._merge = merge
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
        if (shape := self._reader.shape(stored)) != tuple(parameter.shape):
            raise StartupError(
                f"{stored} is {shape} in the weights, but config.json makes it "
                f"{tuple(parameter.shape)}: they do not belong together."
            )
        if (cut := self._share.cut(name)) is None:
            tensor = self._reader.read(stored)
        else:
            axis = cut.axis ^ transpose
            indices = ((*[slice(None)] * axis, slice(span.start, span.stop)) for span in cut.spans)
            tensor = _joined([self._reader.read(stored, index) for index in indices], axis)
        tensor = tensor.T if transpose else tensor
        return (tensor if self._merge is None else merged(self._merge, name, tensor, cut)).to(self._dtype)


def _joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat(tensors, axis) if len(tensors) > 1 else tensors[0]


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
    joined = _joined(weights).contiguous()
    del weights
    layer = pack(joined, bias)
    layer.parts = tuple(map(Part, names, accumulate(sizes, initial=0), sizes))
    for name, module in stand_ins(layer).items():
        model.set_submodule(name, module)


def _load_parameters(module: nn.Module, module_name: str, source: _Source, device: Device) -> None:
    """Those of its own that are yet to load."""
    activation_dtype = getattr(torch, device.facts.activation_dtype)
    for name, parameter in list(module.named_parameters(recurse=False)):
        if source.holds(parameter):
            tensor = source.read(f"{module_name}.{name}".lstrip("."))
            dtype = tensor.dtype if isinstance(module, nn.Embedding) else activation_dtype
            setattr(module, name, frozen(tensor.to(device.torch_device, dtype, copy=True)))


def _load_the_rest(model: Any, source: _Source, device: Device) -> None:
    activation_dtype = getattr(torch, device.facts.activation_dtype)
    for module_name, module in model.named_modules():
        _load_parameters(module, module_name, source, device)
        for name, buffer in list(module.named_buffers(recurse=False)):
            setattr(module, name, buffer.to(device.torch_device))
        if isinstance(module, nn.Embedding) and module.weight.dtype != activation_dtype:
            module.register_forward_hook(lambda _module, _args, rows: rows.to(activation_dtype))
