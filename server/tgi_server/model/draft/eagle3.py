"""Reads an EAGLE-3 head, in the layout of its authors or in that of the `speculators` library."""

from typing import Any

import torch
import transformers
from torch import Tensor

from tgi_server.config.config import Config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.draft.checkpoint import DraftCheckpoint, RenamedReader, renamed, target_weight
from tgi_server.model.draft.heads import HEAD_OPTIONS, Eagle3Options
from tgi_server.model.files.repository import explain_load_errors
from tgi_server.model.files.weight_reader import WeightReader
from tgi_server.model.structure import ModelStructure
from tgi_server.planner.specs import HeadSpec
from tgi_server.protocol.errors import StartupError

_LAYER_IDS = "eagle_aux_hidden_state_layer_ids"
_EMBEDDING = "model.embed_tokens.weight"
_LAYER = "model.layers.0."
_PREFIXES = {
    **{f"{layer}hidden_norm.": f"{_LAYER}hidden_norm." for layer in ("midlayer.", "layers.0.")},
    **dict.fromkeys(("midlayer.", "layers.0."), f"{_LAYER}block."),
    **{name: _LAYER + name for name in ("fc.", "input_norm.")},
    **{name: f"model.{name}" for name in ("norm.", "embed_tokens.")},
    **dict.fromkeys(("d2t", "t2d", "verifier")),  # the last two serve only in training
    "": "",
}


def is_eagle3(values: dict[str, Any]) -> bool:
    """Returns whether a config.json is an EAGLE-3 head's. Refuses the other methods of `speculators`."""
    if (method := values.get("speculators_model_type", "eagle3")) != "eagle3":
        raise StartupError(f"It is a speculator of the type {method}: name one of the type eagle3.")
    is_named_so = "eagle3" in str(values.get("architectures")).lower()
    return is_named_so or bool(values.keys() & {"speculators_model_type", "draft_vocab_size"})


class Eagle3Checkpoint(DraftCheckpoint):
    def __init__(self, config: Config, target: Checkpoint, structure: ModelStructure) -> None:
        self._target, self._structure = target, structure
        super().__init__(config)

    def _stock_config(self) -> Any:
        values, target = self.config_json(), self._structure.spec
        layer = dict(values.get("transformer_layer_config") or values)
        with explain_load_errors("its config.json", self.folder, ["config.json"]):
            self.head = HeadSpec(_target_layers(values, target.layers), bool(values.get("norm_output")))
            family = layer.pop("model_type", "llama")
            if family not in ("llama", "qwen3") or layer.get("num_hidden_layers") != 1:
                raise StartupError(
                    f"Its model_type is {family!r:.50} and its num_hidden_layers is "
                    f"{layer.get('num_hidden_layers')!r:.50}. An EAGLE-3 head must have one `llama` or "
                    "`qwen3` layer: name another."
                )
            # `auto_map` names the code of its training library.
            changes: dict[str, Any] = {"architectures": None, "auto_map": {}, "tie_word_embeddings": False}
            config = transformers.AutoConfig.for_model(family, **layer | changes)
        width = values.get("target_hidden_size") or config.hidden_size
        if (width, config.vocab_size) != (target.hidden_size, target.vocab_size):
            raise StartupError(
                f"It is a head for a model with a hidden size of {width} and {config.vocab_size} tokens, and "
                f"the served one has {target.hidden_size} and {target.vocab_size}: name that model's head."
            )
        options = Eagle3Options(
            target_size=len(self.head.layers) * width,
            vocab_size=values.get("draft_vocab_size") or config.vocab_size,
            norm_before_residual=values.get("norm_before_residual", "speculators_model_type" in values),
            norm_before_fc=bool(values.get("norm_before_fc")),
        )
        setattr(config, HEAD_OPTIONS, options)
        return config

    def weights(self) -> WeightReader | None:
        if (reader := super().weights()) is None:
            return None
        sources = renamed(reader, _PREFIXES)
        if _EMBEDDING not in sources and (target := self._target.weights()) is not None:
            sources |= target_weight(target, self._structure.embedding_name, _EMBEDDING)
        return RenamedReader(sources)

    def token_ids(self) -> Tensor | None:
        count, limit = getattr(self.model_config, HEAD_OPTIONS).vocab_size, self.model_config.vocab_size
        if (reader := super().weights()) is None or ("d2t" not in reader and count == limit):
            return None
        if "d2t" in reader and reader.shape("d2t") == (count,):
            token_ids = torch.arange(count) + reader.read("d2t").long()  # it stores the differences
            if token_ids.min() >= 0 and token_ids.max() < limit:
                return token_ids
        raise StartupError(f"Its weights have no d2t that maps its {count} tokens to the served model's.")


def _target_layers(values: dict[str, Any], count: int) -> tuple[int, ...]:
    """Returns the target's layers whose inputs the head reads."""
    # Under `eagle_config`, the numbers are those of the layers whose outputs it reads.
    nested = [index + 1 for index in (values.get("eagle_config") or {}).get(_LAYER_IDS) or ()]
    layers = tuple(sorted(values.get(_LAYER_IDS) or nested or (2, count // 2, count - 3)))
    if layers[0] < 0 or layers[-1] > count:
        raise StartupError(f"It reads the layers {layers}, and the served model has {count}: name its head.")
    return layers
