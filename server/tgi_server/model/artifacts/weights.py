"""Writes an artifact's model as safetensors in the served dtype, with any LoRA adapter merged.

Quantized weights are copied as they are stored, unless an adapter is merged into them.
"""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.layers.linear import is_transposed
from tgi_server.model.building import weightless_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.lora.base_weights import read_adapter_to_merge
from tgi_server.model.quantized.reader import QuantizedReader
from tgi_server.model.saving import save_config_and_tokenizer, save_weights
from tgi_server.model.structure import inspect_model
from tgi_server.model.text_model import DTYPE_KEYS
from tgi_server.model.weight_source import WeightSource
from tgi_server.protocol.errors import ConfigError


def write_model(
    folder: Path, checkpoint: Checkpoint, config: Config, dtype: str, *, dequantizes: bool = False
) -> None:
    folder.mkdir()
    keeps_codes = checkpoint.scheme is not None and not (dequantizes or checkpoint.merged_adapter)
    if not config.model.random_weights:
        save_weights(folder, _converted_tensors(checkpoint, config, getattr(torch, dtype), keeps_codes))
    config_json = checkpoint.config_json()
    config_json.pop("quantization_config", None)
    if keeps_codes:
        config_json["quantization_config"] = checkpoint.quantization()
    save_config_and_tokenizer(folder, checkpoint, config_json | dict.fromkeys(DTYPE_KEYS, dtype))


def _converted_tensors(
    checkpoint: Checkpoint, config: Config, dtype: torch.dtype, keeps_codes: bool
) -> Iterator[tuple[str, Tensor]]:
    """Yields the tensors under their stored names, which every release of transformers can read."""
    structure, reader = inspect_model(checkpoint, config), checkpoint.weights()
    assert reader is not None
    model = weightless_model(checkpoint.model_config, config.model.trust_remote_code, structure.spec.runner)
    merge = read_adapter_to_merge(config, checkpoint, structure)
    source = WeightSource(model, reader, dtype, merge=merge)
    copied: set[str] = set()
    if keeps_codes and isinstance(reader, QuantizedReader):
        copied.update(reader.parts)
        yield from (
            (name, reader.stored.read(name)) for parts in reader.parts.values() for name in parts.values()
        )
    written = set(copied)
    for name, _ in model.named_parameters(remove_duplicate=False):
        owner, _, kind = name.rpartition(".")
        transpose = kind == "weight" and is_transposed(model.get_submodule(owner))
        stored = source.stored_name(name)
        if stored in copied:
            continue
        if stored is None and source.sources(name):  # the tensors that it comes from are copied below
            if merge is not None and owner in merge.layers:
                raise ConfigError(
                    f"The adapter cannot be merged into {owner}, which the checkpoint stores as part of "
                    "another tensor. Export the base model with --lora-adapters instead."
                )
            continue
        # A tied weight is written once, unless a merged adapter has made the two differ.
        if stored is not None and stored in written:
            if merge is None or torch.equal(source.read(name), reader.read(stored).to(dtype)):
                continue
            stored = name
        tensor = source.read(name, transpose=transpose)
        assert stored is not None
        written.add(stored)
        yield stored, tensor.T if transpose else tensor
    for stored in reader:
        if stored not in written:
            tensor = reader.read(stored)
            yield stored, tensor.to(dtype) if tensor.is_floating_point() and tensor.dim() > 1 else tensor
