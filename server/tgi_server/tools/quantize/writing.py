"""Quantizes a checkpoint one tensor at a time, with the compressed-tensors library's rounding and packing."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from torch import Tensor, nn

from tgi_server.config.config import Config
from tgi_server.model.building import weightless_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.files.repository import read_json
from tgi_server.model.saving import save_config_and_tokenizer, save_weights
from tgi_server.model.structure import inspect_model
from tgi_server.model.weight_source import WeightSource
from tgi_server.planner.specs import LinearSpec
from tgi_server.protocol.errors import ConfigError


class Job(NamedTuple):
    """A model whose decoder layers' linear layers can be quantized by `scheme`."""

    config: Config
    checkpoint: Checkpoint
    model: Any  # without weights
    linears: list[LinearSpec]
    scheme: Any  # compressed-tensors' QuantizationScheme


def open_job(config: Config, preset: str, group_size: int | None) -> Job:
    """Refuses what cannot be quantized, before any weight is read."""
    checkpoint = Checkpoint(config)
    if checkpoint.scheme or checkpoint.merged_adapter:
        raise ConfigError(
            f"{config.model.model_id} is quantized already, or is an adapter: name a plain model."
        )
    spec = inspect_model(checkpoint, config).spec
    model = weightless_model(checkpoint.model_config, config.model.trust_remote_code, spec.runner)
    linears = [
        each for each in spec.linears if each.in_layer and type(model.get_submodule(each.name)) is nn.Linear
    ]
    if not linears:
        raise ConfigError(
            f"A {model.config.model_type} model has no nn.Linear layers, which the format needs."
        )
    scheme = _scheme(preset, group_size)
    for linear in linears:
        if linear.inputs % (size := scheme.weights.group_size or 1):
            raise ConfigError(
                f"{linear.name} has {linear.inputs} inputs, which groups of {size} do not fill: "
                f"give --groupsize {math.gcd(size, *(each.inputs for each in linears))}."
            )
    return Job(config, checkpoint, model, linears, scheme)


def write_rounded(job: Job, folder: Path) -> int:
    """Writes the model with each weight rounded to the nearest code, and returns the number of layers."""
    _, checkpoint, model, linears, scheme = job
    reader = checkpoint.weights()
    assert reader is not None
    source = WeightSource(model, reader, torch.float32)
    weights = [f"{each.name}.weight" for each in linears]
    # The format cannot hold a layer that is stored as part of another tensor, so that one stays as it is.
    to_quantize = {
        stored: name for name in weights if (stored := source.stored_name(name)) or not source.sources(name)
    }
    layout = "pack-quantized" if scheme.weights.type == "int" else "float-quantized"

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for stored in reader:
            if stored in to_quantize:
                parts = _compress_weight(reader.read(stored), scheme, layout)
                yield from ((stored.removesuffix("weight") + part, each) for part, each in parts.items())
            else:
                yield stored, reader.read(stored)

    if None in to_quantize:
        source.read(to_quantize[None])  # raises the error that names the missing weight
    folder.mkdir(parents=True, exist_ok=True)
    save_weights(folder, tensors())
    unquantized = [name for name in reader if name not in to_quantize and len(reader.shape(name)) == 2]
    quantization_config = QuantizationConfig(
        config_groups={"group_0": scheme},
        format=layout,
        quantization_status="compressed",
        ignore=sorted({"lm_head", *(name.removesuffix(".weight") for name in unquantized)}),
    )
    settings = {"quantization_config": quantization_config.model_dump(mode="json")}
    save_config_and_tokenizer(folder, checkpoint, read_json(checkpoint.folder / "config.json") | settings)
    return len(to_quantize)


def _scheme(preset: str, group_size: int | None) -> Any:
    scheme = preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    if group_size is None:
        group_size = weights.group_size if weights.num_bits == 4 else -1
    if group_size > 0 and weights.type != "int":
        raise ConfigError(f"--groupsize cannot be honoured: {preset} has no groups. Remove it.")
    if weights.type != "int":
        return scheme
    grouping = {"strategy": "group", "group_size": group_size} if group_size > 0 else {"strategy": "channel"}
    scheme.weights = QuantizationArgs(
        num_bits=weights.num_bits, type=weights.type, symmetric=weights.symmetric, **grouping
    )
    return scheme


def _compress_weight(weight: Tensor, scheme: Any, layout: str) -> dict[str, Tensor]:
    groups = weight.unflatten(1, (-1, scheme.weights.group_size or weight.shape[1]))
    scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights)
    parts = {"weight": weight.float(), "weight_scale": scales, "weight_zero_point": zeros}
    return BaseCompressor.get_value_from_registry(layout).compress(parts, scheme)
