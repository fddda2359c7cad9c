"""Refuses a model whose config shows that it does not generate text, and says what it is instead."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from tgi_server.model.text_model import has_separate_text_model, is_multimodal
from tgi_server.protocol.errors import StartupError

_USE_A_DECODER = "Name a decoder-only language model; docs/models.md lists the families that are served."
_USE_TEI = f"{_USE_A_DECODER} For embeddings and scores, use text-embeddings-inference."
_GENERATIVE_CLASS = re.compile(r"ForCausalLM|LMHeadModel|DoubleHeadsModel|WithValueHead|Decoder$")
# Patterns for the name of a model's class, and what such a model is.
_HEADS = {
    r"For(Sequence|Token)Classification|ForMultipleChoice|Reward|ForRanking": "a classifier or a reranker",
    r"ForMaskedLM|ForPreTraining|ForNextSentencePrediction": "an encoder",
    r"ForQuestionAnswering": "a model that finds answers in a text",
}


def refuse_non_generator(config: Any, folder: Path, model_id: str) -> None:
    if found := _other_task(config, folder):
        task, advice = found
        name = next(iter(_architectures(config)), config.model_type)
        raise StartupError(f"{model_id} ({name}) cannot be served: it is {task}. {advice}")


def _other_task(config: Any, folder: Path) -> tuple[str, str] | None:
    """Returns what the model is and some advice, or None if it generates text."""
    family, names = config.model_type, _architectures(config)
    if _is_listed(family, "CTC", "SPEECH_SEQ_2_SEQ", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM"):
        return "a speech or audio model, and only text is generated here", _USE_A_DECODER
    if getattr(config, "is_encoder_decoder", False):
        return "an encoder-decoder model, and its encoder would not be run", _USE_A_DECODER
    if _pools_embeddings(folder):
        return (
            "an embedding model (its modules.json pools the hidden states), and generates no text",
            _USE_TEI,
        )
    if _is_listed(family, "IMAGE_CLASSIFICATION"):
        return "a vision model, and generates no text", _USE_A_DECODER
    if has_separate_text_model(config) or is_multimodal(config):
        return _other_head(names)
    if not _has_causal_class(config):
        return _without_causal_class(config, names)
    # An encoder family may have a causal class too, which is causal only with one of these settings.
    is_decoder = any(getattr(config, key, False) for key in ("is_decoder", "causal"))
    if _is_listed(family, "MASKED_LM") and not is_decoder:
        return _other_head(names) or ("an encoder, and generates no text", _USE_TEI)
    is_bare = names == [modeling_auto.MODEL_MAPPING_NAMES.get(family)] and names[0].endswith("Model")
    if is_bare and not getattr(config.get_text_config(), "tie_word_embeddings", False):
        return "saved without a language-model head, as embedding models are", _USE_TEI
    return _other_head(names)


def _other_head(names: list[str]) -> tuple[str, str] | None:
    if any(map(_GENERATIVE_CLASS.search, names)):
        return None
    found = (task for pattern, task in _HEADS.items() if any(re.search(pattern, each) for each in names))
    return next(((f"{task}, and generates no text", _USE_TEI) for task in found), None)


def _without_causal_class(config: Any, names: list[str]) -> tuple[str, str]:
    family = config.model_type
    if hasattr(config, "vision_config") or hasattr(config, "num_channels"):
        return "a vision model, and generates no text", _USE_A_DECODER
    if _is_listed(family, "MASKED_LM", "TEXT_ENCODING"):
        return _other_head(names) or ("an encoder, and generates no text", _USE_TEI)
    cause = f"of the family {family}, for which transformers has no causal language model"
    return _other_head(names) or (cause, _USE_A_DECODER)


def _architectures(config: Any) -> list[str]:
    return [str(name) for name in getattr(config, "architectures", None) or ()]


def _is_listed(family: str, *tasks: str) -> bool:
    return any(family in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)


def _has_causal_class(config: Any) -> bool:
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _pools_embeddings(folder: Path) -> bool:
    """Returns whether sentence-transformers saved the model, and its weights list no LM head."""
    modules, index = folder / "modules.json", folder / "model.safetensors.index.json"
    if not modules.is_file() or b"Pooling" not in modules.read_bytes():
        return False
    return not (index.is_file() and b'"lm_head.weight"' in index.read_bytes())
