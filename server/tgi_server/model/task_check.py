"""Tells from a model's config whether it generates text or has a pooling task, and refuses any other."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from tgi_server.model.text_model import has_separate_text_model, is_multimodal
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.pooling import PoolingTask

_USE_A_DECODER = "Name a decoder-only language model; docs/models.md lists the families that are served."
_OR_POOL = f"{_USE_A_DECODER} For embeddings and scores, see docs/embeddings.md."
_GENERATIVE_CLASS = re.compile(r"ForCausalLM|LMHeadModel|DoubleHeadsModel|WithValueHead|Decoder$")
# Patterns for the name of a model's class, and what such a model is.
_HEADS = {
    r"For(Sequence|Token)Classification|ForMultipleChoice|Reward|ForRanking": "a classifier or a reranker",
    r"ForMaskedLM|ForPreTraining|ForNextSentencePrediction": "an encoder",
    r"ForQuestionAnswering": "a model that finds answers in a text",
}


def pooling_task(config: Any, folder: Path) -> PoolingTask | None:
    """Returns the task that the model's files show, or None if they show no pooling model."""
    names = _architectures(config)
    if any("ForQuestionAnswering" in name for name in names):
        return "answer"
    if any("ForSequenceClassification" in name for name in names):
        return "rerank"
    is_bare = names == [modeling_auto.MODEL_MAPPING_NAMES.get(config.model_type)]
    is_encoder = _is_listed(config.model_type, "MASKED_LM") and not getattr(
        config, "is_encoder_decoder", False
    )
    # A folder with nothing but a config can only be planned, and a decoder's config does not tell.
    is_named_so = "embed" in folder.name.lower() and [path.name for path in folder.iterdir()] == [
        "config.json"
    ]
    return "embed" if _pools_embeddings(folder) or (is_bare and is_encoder) or is_named_so else None


def is_causal(config: Any) -> bool:
    is_decoder = _has_causal_class(config) and not _is_listed(config.model_type, "MASKED_LM")
    return is_decoder and getattr(config, "is_causal", True)


def refuse_unpoolable(config: Any, task: PoolingTask, model_id: str) -> None:
    """Refuses a model that the pooling runner would not compute rightly."""
    sizes = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    if getattr(config, "is_encoder_decoder", False):
        cause = "it is an encoder-decoder model"
    elif is_multimodal(config) or not all(isinstance(getattr(config, name, None), int) for name in sizes):
        cause = "it is not a transformer for text alone"
    elif task == "rerank" and config.num_labels != 1:
        cause = f"it is a classifier with {config.num_labels} labels, and a reranker has one score"
    elif task == "rerank" and is_causal(config) and config.pad_token_id is None:
        cause = "its config.json has no pad_token_id, by which it finds an input's last token"
    else:
        return
    raise StartupError(f"{model_id} cannot be served: {cause}. docs/embeddings.md lists the models that can.")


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
            _OR_POOL,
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
        return _other_head(names) or ("an encoder, and generates no text", _OR_POOL)
    is_bare = names == [modeling_auto.MODEL_MAPPING_NAMES.get(family)] and names[0].endswith("Model")
    if is_bare and not getattr(config.get_text_config(), "tie_word_embeddings", False):
        return "saved without a language-model head, as embedding models are", _OR_POOL
    return _other_head(names)


def _other_head(names: list[str]) -> tuple[str, str] | None:
    if any(map(_GENERATIVE_CLASS.search, names)):
        return None
    found = (task for pattern, task in _HEADS.items() if any(re.search(pattern, each) for each in names))
    return next(((f"{task}, and generates no text", _OR_POOL) for task in found), None)


def _without_causal_class(config: Any, names: list[str]) -> tuple[str, str]:
    family = config.model_type
    if hasattr(config, "vision_config") or hasattr(config, "num_channels"):
        return "a vision model, and generates no text", _USE_A_DECODER
    if _is_listed(family, "MASKED_LM", "TEXT_ENCODING"):
        return _other_head(names) or ("an encoder, and generates no text", _OR_POOL)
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
