"""Refuses a checkpoint with a tensor that the model does not read, unless it is known to be harmless.

Names are compared against the whole model, so every rank reaches the same verdict.
"""

import json
import logging
import re
from collections.abc import Iterable
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

from tgi_server.config.config import Config
from tgi_server.model.artifacts.manifest import is_artifact
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.text_model import is_multimodal
from tgi_server.model.weight_source import WeightSource
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)

_HARMLESS = (
    # Buffers that older releases saved, and that the model computes from its config.
    r"(^|\.)(inv_freq|original_inv_freq|cos_cached|sin_cached|position_ids|embed_positions)$",
    r"\.(attn|attention|self_attn|self_attention)\.(bias|masked_bias|causal_mask)$",
    r"^(transformer\.)?bias$",
    # Scales for quantizing activations and the KV cache, which this server does not use.
    r"\.(input|output|activation)_(scale|scale_ub|zero_point|global_scale)$",
    r"\.(q|k|v|kv|prob)_(scale|zero_point)$",
    # Settings that TGI's quantizer stored as tensors, and the bookkeeping of Transformer Engine.
    r"^gptq_(bits|groupsize)$|\._extra_state$",
    # Heads other than the served one, which only read the hidden states.
    r"^(v_head|value_head|score|multiple_choice_head|medusa_head)\.",
    # Multi-token prediction layers.
    r"^(model\.)?(mtp|mtp_layers)\.",
)
# In a pooling model, these heads are left over from pre-training.
PRETRAINING_HEADS = (r"(^|\.)pooler\.", r"^(cls|lm_head|vocab_\w+|predictions|discriminator_predictions)\.")
_LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
_MAX_NAMES_SHOWN = 3


def refuse_unused_tensors(
    model: Any,
    source: WeightSource,
    reader: WeightReader | None,
    config: Config,
    harmless: Iterable[str] = (),
) -> None:
    """Checks a model that still has all its parameters. `harmless` adds patterns of names to accept."""
    if reader is None:
        return
    parameters = [source.sources(name) for name, _ in model.named_parameters(remove_duplicate=False)]
    if not all(parameters):
        return  # loading will name the missing weight, which is the real cause
    buffers = (source.sources(name) for name, _ in model.named_buffers(remove_duplicate=False))
    read = set(chain(*parameters, *buffers))
    patterns = (*_HARMLESS, *harmless, *_declared_ignorable(model))
    is_harmless = re.compile("|".join(f"(?:{pattern})" for pattern in patterns)).search
    unused = [
        name
        for name in reader
        if name not in read
        and not (is_harmless(name) or is_harmless(source.converted_name(name)) or _is_zero_bias(reader, name))
    ]
    if not unused:
        return
    more = f" and {len(unused) - _MAX_NAMES_SHOWN} more" if len(unused) > _MAX_NAMES_SHOWN else ""
    finding = (
        f"The weights hold {', '.join(name[:120] for name in unused[:_MAX_NAMES_SHOWN])}{more}, which the "
        f"{model.config.model_type} model of this config.json does not read"
    )
    if is_artifact(Path(config.model.model_id).expanduser()):
        # `export` runs this check, so only an artifact from an earlier release gets here, and it must open.
        logger.warning("%s. Export the artifact again from the original to have that checked.", finding)
        return
    raise StartupError(
        f"{finding}: they do not belong together, and the answers could be wrong. Use the config.json that "
        "was saved with these weights, or, if the tensors are left over, load the model with transformers "
        "and save it again."
    )


def unserved_tensor_patterns(
    model: Any, source: WeightSource, full_config: Any, layers_name: str, config: Config
) -> list[str]:
    """Returns patterns for the stored tensors that are left out on purpose.

    Those are multi-token prediction layers, layers that --config-override removes, and all that is outside
    the text model of a multimodal checkpoint.
    """
    first_layer = next(name for name, _ in model.named_parameters() if name.startswith(f"{layers_name}.0."))
    stored_layers = re.escape(next(iter(source.sources(first_layer)), "").partition(".0.")[0])
    count = len(model.get_submodule(layers_name))
    draft_layers = range(
        count, count + (getattr(model.config.get_text_config(), "num_nextn_predict_layers", None) or 0)
    )
    patterns = [rf"^{stored_layers}\.{index}\." for index in draft_layers]
    override = json.dumps(json.loads(config.model.config_override or "{}"))
    if any(f'"{key}"' in override for key in _LAYER_COUNT_KEYS):
        kept = "|".join(map(str, range(count)))
        patterns.append(rf"^{stored_layers}\.(?!({kept})\.)")
    has_sub_models = any(key.endswith("_config") for key in full_config.sub_configs)
    if has_sub_models and hasattr(full_config, "text_config") and not is_multimodal(model.config):
        patterns.append(_outside_the_text_model(model, source))
    return patterns


def _outside_the_text_model(model: Any, source: WeightSource) -> str:
    """Returns a pattern for the names outside the text model's prefix, such as encoders and projectors."""
    base_prefix = f"{model.base_model_prefix}."
    names = [name for name, _ in model.named_parameters()]
    inner = [name for name in names if name.startswith(base_prefix)] or [
        each for each in names if "head" not in each
    ]
    paths = [next(iter(source.sources(name)), "").split(".") for name in inner]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    prefix = "".join(f"{parts[0]}." for parts in shared)
    return rf"^(?!{re.escape(prefix)}|.*lm_head\.)"


def _declared_ignorable(model: Any) -> set[str]:
    """Returns the patterns of unexpected tensors that transformers itself ignores for this model."""
    declared = (
        getattr(module, "_keys_to_ignore_on_load_unexpected", None) or () for module in model.modules()
    )
    # transformers matches "attn.bias" within "c_attn.bias" too, which is a linear layer's.
    return {
        rf"(?<![a-z_])(?:{pattern})" if pattern[0].isalpha() else pattern
        for patterns in declared
        for pattern in patterns
    }


def _is_zero_bias(reader: WeightReader, name: str) -> bool:
    """Returns whether the tensor is an all-zero bias, which AutoGPTQ stored for each layer without one."""
    return name.endswith(".bias") and not reader.read(name).any()
