"""Checks a LoRA adapter against the weights of its base model.

PEFT stores the LM head and the embedding in some adapters, and loads them over the base model's. Here the
base model is shared with other requests, so such an adapter is served only if its copies equal the base's.
"""

import torch
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.layers.linear import is_transposed
from tgi_server.model.building import weightless_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.lora.peft_format import MERGE_ADVICE, LoRAAdapter, name_variants, read_lora
from tgi_server.model.lora.sources import adapter_startup_errors
from tgi_server.model.structure import ModelStructure
from tgi_server.model.weight_source import WeightSource
from tgi_server.protocol.adapters import CONFIG_NAME, AdapterFiles
from tgi_server.protocol.errors import StartupError, ValidationError

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK_ROWS = 4096


def read_checked_adapter(
    config: Config, checkpoint: Checkpoint, structure: ModelStructure, files: AdapterFiles
) -> LoRAAdapter:
    """Reads an adapter, and raises ValidationError if it does not suit this base model."""
    lora = read_lora(files, structure.spec.linears_by_name)
    is_tied = getattr(checkpoint.model_config, "tie_word_embeddings", False)
    if lora.config.get("ensure_weight_tying") and is_tied and structure.lm_head_name in lora.layers:
        raise ValidationError(
            f"`ensure_weight_tying` in its {CONFIG_NAME} extends it from the head to the embedding, which is "
            f"not supported; {MERGE_ADVICE}"
        )
    if lora.base_weights and not config.model.random_weights:
        try:
            _check_base_weights(lora, config, checkpoint, structure)
        except (StartupError, OSError) as error:
            raise ValidationError(
                f"its stored base weights cannot be compared with the model's ({str(error).rstrip('.')})"
            ) from None
    return lora


def read_adapter_to_merge(
    config: Config, checkpoint: Checkpoint, structure: ModelStructure
) -> LoRAAdapter | None:
    """Returns the adapter to merge into the weights, if --model-id names an adapter."""
    if checkpoint.merged_adapter is None:
        return None
    with adapter_startup_errors(config.model.model_id):
        return read_checked_adapter(config, checkpoint, structure, checkpoint.merged_adapter)


def _check_base_weights(
    lora: LoRAAdapter, config: Config, checkpoint: Checkpoint, structure: ModelStructure
) -> None:
    model = weightless_model(checkpoint.model_config, config.model.trust_remote_code, structure.spec.runner)
    source = WeightSource(model, checkpoint.weights(), torch.float32)
    for key, stored in lora.base_weights.items():
        variants = name_variants(key.replace(".base_layer.", "."))
        name = next((each for each in variants if each in structure.parameters), None)
        if name is None:
            raise ValidationError(f"its tensor {key:.120} belongs to no layer of this model")
        transpose = name.endswith(".weight") and is_transposed(
            model.get_submodule(name.removesuffix(".weight"))
        )
        base = source.read(name, transpose=transpose)
        if not _is_copy(stored.T if transpose else stored, base):
            raise ValidationError(
                f"its tensor {key:.120} differs from this model's {name}, and an adapter cannot replace the "
                f"base's weights; {MERGE_ADVICE}"
            )


def _is_copy(stored: Tensor, base: Tensor) -> bool:
    """Returns whether the tensors are equal, allowing either to have been rounded to 16 bits."""

    def rounds_to(exact: Tensor, rounded: Tensor, dtype: torch.dtype) -> bool:
        pairs = zip(exact.split(_CHUNK_ROWS), rounded.split(_CHUNK_ROWS), strict=True)
        return all(torch.equal(rows.to(dtype).float(), others.float()) for rows, others in pairs)

    return stored.shape == base.shape and any(
        rounds_to(base, stored, dtype) or rounds_to(stored, base, dtype) for dtype in _PRECISIONS
    )
