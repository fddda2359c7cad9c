"""Reads the multi-token prediction (MTP) layer that a checkpoint stores beside its own layers."""

import copy
from typing import Any

from tgi_server.config.config import Config
from tgi_server.model.draft.checkpoint import DraftCheckpoint, RenamedReader, renamed, target_weight
from tgi_server.model.draft.heads import HEAD_OPTIONS, MtpOptions
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.specs import HeadSpec
from tgi_server.protocol.errors import StartupError

_COUNT_KEYS = ("num_nextn_predict_layers", "mtp_num_hidden_layers", "num_mtp_layers")
# For each layout: the prefix of its own tensors, that of its decoder layer's, and its names for the norm of
# the embedding, the norm of the feature, the projection and the final norm.
_DEEPSEEK = "{layers}.{count}.", "{layers}.{count}.", "enorm hnorm eh_proj shared_head.norm"
_QWEN = "mtp.", "mtp.layers.0.", "pre_fc_norm_embedding pre_fc_norm_hidden fc norm"
_MIMO = (
    "model.mtp_layers.0.",
    "model.mtp_layers.0.",
    "token_layernorm hidden_layernorm input_proj final_layernorm",
)


class MtpCheckpoint(DraftCheckpoint):
    """The first MTP layer, which makes every draft token, with copies of the embedding and the LM head."""

    head = HeadSpec(layers=(), norms_output=True)

    def __init__(self, config: Config, structure: ModelStructure) -> None:
        super().__init__(config)
        if not any(getattr(self.model_config.get_text_config(), key, None) for key in _COUNT_KEYS):
            raise StartupError(
                "The model's config.json declares no multi-token prediction layers: remove it."
            )
        self._structure = structure
        self.merged_adapter = None
        self.model_config = _one_layer(self.model_config.get_text_config())

    def weights(self) -> WeightReader | None:
        if (reader := super().weights()) is None:
            return None
        structure, layer = self._structure, "model.layers.0."
        own_names = (f"{layer}enorm.", f"{layer}hnorm.", f"{layer}eh_proj.", "model.norm.")
        for layout in (_DEEPSEEK, _QWEN, _MIMO):
            own, block = (
                each.format(layers=structure.layers_name, count=structure.spec.layers) for each in layout[:2]
            )
            stored_names = [f"{own}{name}." for name in layout[2].split()]
            if not all(f"{name}weight" in reader for name in stored_names):
                continue
            prefixes: dict[str, str | None] = dict(zip(stored_names, own_names, strict=True))
            prefixes |= dict.fromkeys((f"{own}embed_tokens.", f"{own}shared_head."))  # copies of the target's
            setattr(self.model_config, HEAD_OPTIONS, MtpOptions(features_first=layout is _MIMO))
            return RenamedReader(
                renamed(reader, prefixes | {block: f"{layer}block."})
                | target_weight(reader, structure.embedding_name, "model.embed_tokens.weight")
                | target_weight(reader, structure.lm_head_name, "lm_head.weight")
            )
        raise StartupError(
            "The weights hold no multi-token prediction layer in the layout of DeepSeek, Qwen or MiMo. "
            "Fine-tuned and quantized copies often lack it: serve the original, or remove the flag."
        )


def _one_layer(target_config: Any) -> Any:
    """Returns the config of a head whose decoder layer is like the target's last."""
    config, count = copy.deepcopy(target_config), target_config.num_hidden_layers
    for name, value in list(vars(config).items()):
        if name.endswith("_types") and isinstance(value, list) and len(value) == count:
            vars(config)[name] = (getattr(config, f"mtp_{name}", None) or value[::-1])[:1]
    if getattr(config, "first_k_dense_replace", 0):
        config.first_k_dense_replace = int(config.first_k_dense_replace >= count)
    config.num_hidden_layers = 1
    setattr(config, HEAD_OPTIONS, MtpOptions())
    return config
