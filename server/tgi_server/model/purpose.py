"""Tells from a model's config that it does not generate text from text, and what it is for instead."""

import re
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from tgi_server.model.vision.families import TEXT_ONLY, TOWERS
from tgi_server.protocol.errors import StartupError

_NAME_A_GENERATOR = "Name a decoder-only language model; docs/models.md lists the families that are served."
_USE_TEI = f"{_NAME_A_GENERATOR} For embeddings and scores, use text-embeddings-inference."
_GENERATES = re.compile(r"ForCausalLM|LMHeadModel|DoubleHeadsModel|WithValueHead|Decoder$")
# How the name of a model's class ends, and what that makes it.
_HEADS = {
    r"For(Sequence|Token)Classification|ForMultipleChoice|Reward|ForRanking": "a classifier or a reranker",
    r"ForMaskedLM|ForPreTraining|ForNextSentencePrediction": "an encoder",
    r"ForQuestionAnswering": "a model that finds answers in a text",
}


def refuse_non_generator(config: Any, folder: Path, model_id: str) -> None:
    if found := _other_purpose(config, folder):
        purpose, advice = found
        name = next(iter(_architectures(config)), config.model_type)
        raise StartupError(f"{model_id} ({name}) cannot be served: it is {purpose}. {advice}")


def _other_purpose(config: Any, folder: Path) -> tuple[str, str] | None:
    family, names = config.model_type, _architectures(config)
    if _is_listed(family, "CTC", "SPEECH_SEQ_2_SEQ", "AUDIO_CLASSIFICATION", "TEXT_TO_WAVEFORM"):
        return "a speech or audio model, and only text is generated here", _NAME_A_GENERATOR
    if getattr(config, "is_encoder_decoder", False):
        return "an encoder-decoder model, and its encoder would not be run", _NAME_A_GENERATOR
    if _pools_embeddings(folder):
        return (
            "an embedding model (its modules.json pools the hidden states), and generates no text",
            _USE_TEI,
        )
    if family in TOWERS or family in TEXT_ONLY:
        return _other_head(names)
    if not _has_causal_class(config):
        return _without_causal_class(config, names)
    # An encoder's family also has a causal class, which is causal only with this setting.
    is_decoder = any(getattr(config, key, False) for key in ("is_decoder", "causal"))
    if _is_listed(family, "MASKED_LM") and not is_decoder:
        return _other_head(names) or ("an encoder, and generates no text", _USE_TEI)
    is_bare = names == [modeling_auto.MODEL_MAPPING_NAMES.get(family)] and names[0].endswith("Model")
    if is_bare and not getattr(config.get_text_config(), "tie_word_embeddings", False):
        return "saved without a language-model head, as embedding models are", _USE_TEI
    return _other_head(names)


def _other_head(names: list[str]) -> tuple[str, str] | None:
    if any(map(_GENERATES.search, names)):
        return None
    found = (
        purpose for pattern, purpose in _HEADS.items() if any(re.search(pattern, each) for each in names)
    )
    return next(((f"{purpose}, and generates no text", _USE_TEI) for purpose in found), None)


def _without_causal_class(config: Any, names: list[str]) -> tuple[str, str]:
    family = config.model_type
    if _is_listed(family, "IMAGE_TEXT_TO_TEXT"):
        served = ", ".join(TOWERS)
        return (
            f"a vision-language model of the family {family}, and those served are {served}",
            _NAME_A_GENERATOR,
        )
    if hasattr(config, "vision_config") or hasattr(config, "num_channels"):
        return "a vision model, and generates no text", _NAME_A_GENERATOR
    if _is_listed(family, "MASKED_LM", "TEXT_ENCODING"):
        return _other_head(names) or ("an encoder, and generates no text", _USE_TEI)
    cause = f"of the family {family}, for which transformers has no causal language model"
    return _other_head(names) or (cause, _NAME_A_GENERATOR)


def _architectures(config: Any) -> list[str]:
    return [str(name) for name in getattr(config, "architectures", None) or ()]


def _is_listed(family: str, *tasks: str) -> bool:
    return any(family in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in tasks)


def _has_causal_class(config: Any) -> bool:
    has_own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    return has_own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def _pools_embeddings(folder: Path) -> bool:
    """Whether sentence-transformers saved it. One whose weights list a head can generate as well."""
    modules, index = folder / "modules.json", folder / "model.safetensors.index.json"
    if not modules.is_file() or b"Pooling" not in modules.read_bytes():
        return False
    return not (index.is_file() and b'"lm_head.weight"' in index.read_bytes())
