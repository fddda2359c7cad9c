"""Streams the weights in: each is read, converted, packed and placed before the next is read."""

from typing import Any

import torch
from torch import nn

from tgi_patches.patch import PatchContext
from tgi_patches.rope_tables import RopeTableError
from tgi_patches.series import apply_series
from tgi_server.layers.linear import frozen
from tgi_server.layers.quantization.method import Calibrator
from tgi_server.model.building import build_model, in_float32, parameters_on_meta
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.linear_loader import LinearLoader
from tgi_server.model.lora.base_weights import read_adapter_to_merge
from tgi_server.model.partition import WHOLE, ModelPartition
from tgi_server.model.parts import ModelParts
from tgi_server.model.quantized.activation_scales import add_activation_scales
from tgi_server.model.unused_tensors import refuse_unused_tensors, unserved_tensor_patterns
from tgi_server.model.weight_source import WeightSource
from tgi_server.planner.memory import rope_table_positions
from tgi_server.planner.planner import Plan
from tgi_server.platforms.interface import Device
from tgi_server.protocol.errors import StartupError


def load_weights(
    engine_config: EngineConfig, partition: ModelPartition = WHOLE, calibrator: Calibrator | None = None
) -> Any:
    """Returns the stock model with the weights of this rank's part loaded."""
    config, checkpoint, structure, device, plan = engine_config
    # The weights come first, as a draft head's config depends on their layout.
    reader, model_config = checkpoint.weights(), checkpoint.model_config
    if device.spec.dtype == "float32":
        model_config = in_float32(model_config)
    with parameters_on_meta():
        model = build_model(model_config, config.model.trust_remote_code, structure.spec.runner)
    _apply_patches(model, plan, device)
    merge = read_adapter_to_merge(config, checkpoint, structure)
    source = WeightSource(
        model, reader, getattr(torch, device.spec.dtype), partition, merge, device.torch_device
    )
    add_activation_scales(model, source, reader, partition, getattr(torch, device.spec.activation_dtype))
    not_served = unserved_tensor_patterns(
        model, source, checkpoint.full_config, structure.layers_name, config
    )
    refuse_unused_tensors(model, source, reader, config, not_served)
    partition.strip(model)
    linears = LinearLoader(model, source, device, plan.model.stored_format, calibrator)
    # The head and the embedding are the largest, and go first: their temporary copies then raise no peak.
    for group in reversed([group for group in structure.linear_groups if partition.holds(group[0])]):
        if group[0].startswith(structure.layers_name):
            _load_parameters(
                model.get_submodule(structure.embedding_name), structure.embedding_name, source, device
            )
        linears.load(group)
    load_other_tensors(model, source, device)
    linears.finish()
    return model


def load_model(
    engine_config: EngineConfig, partition: ModelPartition = WHOLE, calibrator: Calibrator | None = None
) -> ModelParts:
    """Returns the loaded model in its three parts, for a caller that runs it without a worker."""
    return ModelParts(load_weights(engine_config, partition, calibrator), engine_config.structure)


def _apply_patches(model: Any, plan: Plan, device: Device) -> None:
    positions = rope_table_positions(plan.limits, plan.model, plan.device)
    tokens, operators = plan.limits.max_total_tokens, device.fused_operators()
    try:
        apply_series(model, PatchContext(tokens, operators, positions, device.grouped_linear))
    except RopeTableError as error:
        raise StartupError(
            f"The {plan.device.name} device needs a table of RoPE's angles for {positions} positions, but "
            f"{error}. Keep --max-total-tokens and --max-training-tokens within {plan.device.max_angle}."
        ) from error


def _load_parameters(module: nn.Module, module_name: str, source: WeightSource, device: Device) -> None:
    """Loads those of the module's own parameters that have not been loaded yet."""
    activation_dtype = getattr(torch, device.spec.activation_dtype)
    for name, parameter in list(module.named_parameters(recurse=False)):
        if source.is_unloaded(parameter):
            tensor = source.read(f"{module_name}.{name}".lstrip("."))
            dtype = tensor.dtype if isinstance(module, nn.Embedding) else activation_dtype
            setattr(module, name, frozen(tensor.to(device.torch_device, dtype, copy=True)))


def load_other_tensors(model: Any, source: WeightSource, device: Device) -> None:
    activation_dtype = getattr(torch, device.spec.activation_dtype)
    for module_name, module in model.named_modules():
        _load_parameters(module, module_name, source, device)
        for name, buffer in list(module.named_buffers(recurse=False)):
            if name not in module._non_persistent_buffers_set:
                buffer = source.read_buffer(f"{module_name}.{name}", buffer)
            setattr(module, name, buffer.to(device.torch_device))
        if isinstance(module, nn.Embedding) and module.weight.dtype != activation_dtype:
            module.register_forward_hook(lambda _module, _args, rows: rows.to(activation_dtype))
