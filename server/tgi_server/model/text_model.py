"""The part of a multimodal checkpoint that generates text.

Where images are served, the text model is built alone, and the encoder apart from it. Any other multimodal
class is kept without its encoders, since it may change the masks, the positions or the logits.
"""

import copy
import re
from typing import Any

import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from tgi_server.model.hf_fallback import cache_argument
from tgi_server.model.key_conversion import WRAPPER_TYPE
from tgi_server.model.vision.families import VISION_TOWERS

DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and 4's


def has_separate_text_model(full_config: Any) -> bool:
    return full_config.model_type in VISION_TOWERS and hasattr(full_config, "text_config")


def is_multimodal(config: Any) -> bool:
    """Returns whether transformers generates from this config with one of its image-to-text classes."""
    if type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING or hasattr(config, WRAPPER_TYPE):
        return False
    return (
        config.get_text_config() is not config or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    )


def build_without_encoders(config: Any, attention: str) -> Any:
    """Returns the multimodal class, with none of the modules that are beside its text model and its head."""
    text = config.get_text_config()
    # Some encoders cannot be built with an attention implementation that they do not know.
    implementations = {
        key: attention if getattr(config, key) is text else "eager" for key in config.sub_configs
    }
    model = transformers.AutoModelForImageTextToText.from_config(
        config, attn_implementation=implementations | {"": attention}
    )
    owners = {
        name: each for name, each in model.named_modules() if isinstance(each, transformers.PreTrainedModel)
    }
    if model.get_output_embeddings() is None:  # only the causal model inside it names the head
        inner = next(each for each in owners.values() if each.config is text)
        model.get_output_embeddings = inner.get_output_embeddings
    paths = {module: f"{name}." for name, module in model.named_modules() if name}
    embedding, head = paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]
    text_model = max((f"{name}." for name in owners if embedding.startswith(f"{name}.")), key=len, default="")
    removed: list[str] = []
    for path in paths.values():
        if not (
            embedding.startswith(path) or head.startswith(path) or path.startswith((text_model, *removed))
        ):
            model.set_submodule(path.rstrip("."), _RemovedEncoder())
            removed.append(path)
    patterns = (f"^{re.escape(path)}" for path in removed)
    model._keys_to_ignore_on_load_unexpected = [*(model._keys_to_ignore_on_load_unexpected or ()), *patterns]
    return model


class _RemovedEncoder(nn.Module):
    """Takes the place of a module that only images or audio pass through."""

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("text passes through a part outside the text model")


def text_model_config(full_config: Any) -> Any:
    """Returns the text model's config, with the settings that only the whole model's may have."""
    config, whole = copy.deepcopy(full_config.text_config), vars(full_config)
    vars(config).update({key: whole[key] for key in DTYPE_KEYS if whole.get(key)})
    # A head that the checkpoint stores is read even so.
    if whole.get("tie_word_embeddings"):
        config.tie_word_embeddings = True
    setattr(config, WRAPPER_TYPE, full_config.model_type)
    return config


def lacks_causal_class(config: Any) -> bool:
    """Returns whether this is a text model whose head only the multimodal class has."""
    return hasattr(config, WRAPPER_TYPE) and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


class TextModelForCausalLM(nn.Module):
    """A stock text model with a plain language-model head, under transformers' usual names."""

    base_model_prefix = "model"

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.config, self.model = model.config, model
        embedding = model.get_input_embeddings()
        vocabulary, width = embedding.weight.shape
        self.lm_head = nn.Linear(width, vocabulary, bias=False, dtype=embedding.weight.dtype, device="meta")
        if getattr(self.config, "tie_word_embeddings", False):
            self.lm_head.weight = embedding.weight

    @property
    def base_model(self) -> Any:
        return self.model

    @property
    def dtype(self) -> Any:
        return self.model.dtype

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def get_output_embeddings(self) -> nn.Module:
        return self.lm_head

    def forward(self, past_key_values: Any = None, **inputs: Any) -> Any:
        hidden = self.model(**inputs, **cache_argument(self.model, past_key_values))[0]
        return CausalLMOutput(logits=self.lm_head(hidden))
