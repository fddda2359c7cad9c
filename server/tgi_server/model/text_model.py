"""The text model inside a multimodal checkpoint, which is served without the encoders around it."""

import copy
from typing import Any

import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

from tgi_server.model.hf_fallback import cache_argument
from tgi_server.model.key_conversion import WRAPPER_TYPE
from tgi_server.model.vision.families import VISION_TOWERS

DTYPE_KEYS = ("dtype", "torch_dtype")  # transformers 5's name, and 4's
# Some multimodal classes change the masks, the positions or the logits of their text model. For these, the
# sweep in testing/sweep.py checks that the text model alone gives the same answers, unless it is refused.
_TEXT_ONLY_FAMILIES = """
    aria aya_vision deepseek_vl deepseek_vl_hybrid exaone4_5 fuyu gemma3 gemma4 gemma4_unified glm46v
    glm4v glm4v_moe glm5_next glm_ocr glmga got_ocr2 hyperclovax_vision_v2 idefics2 inkling2 inkling2_loop
    internvl kimi_k25 lfm2_vl lfm3_vl lighton_ocr llama4 llava llava_next_video llava_onevision
    minicpm_ocr minicpmv4_6 minicpmv4_7 minimax_m3_vl mistral3 mistral_large4 nemotron_h_omni ovis2
    ovis2_5 pp_chart2table qianfan_ocr qwen2_5_vl qwen2_vl qwen3_5 qwen3_5_moe qwen3_vl qwen3_vl_moe qwen4
    qwen4_moe video_llama_3 video_llava vipllava
""".split()  # noqa: SIM905


def serves_text_model(full_config: Any) -> bool:
    family = full_config.model_type
    return (family in VISION_TOWERS or family in _TEXT_ONLY_FAMILIES) and hasattr(full_config, "text_config")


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
