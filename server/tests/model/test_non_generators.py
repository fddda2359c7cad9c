"""A model that does not generate text is refused from its config alone. No folder here has weights."""

import json

import pytest
import transformers

from small_models import SIZES
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.errors import StartupError


def plan(folder, family, architecture, **fields):
    config_json = {"model_type": family, "architectures": architecture and [architecture], **fields}
    (folder / "config.json").write_text(json.dumps(config_json))
    return create_engine_config(Config.from_settings(model_id=str(folder), disable_custom_kernels=True)).plan


@pytest.mark.parametrize(
    ("family", "architecture", "cause"),
    [
        ("bert", "BertForMaskedLM", r"is an encoder.*docs/embeddings.md"),
        ("bert", None, "is an encoder"),
        ("xlm-roberta", "XLMRobertaModel", "is an encoder"),
        ("mpnet", "MPNetModel", "is an encoder"),
        ("xlm-roberta", "XLMRobertaForSequenceClassification", "is a classifier or a reranker"),
        ("gpt2", "GPT2ForSequenceClassification", "is a classifier or a reranker"),
        ("mistral", "MistralModel", "without a language-model head"),
        ("t5", "T5ForConditionalGeneration", "is an encoder-decoder"),
        ("bart", "BartForConditionalGeneration", "is an encoder-decoder"),
        ("whisper", "WhisperForConditionalGeneration", "is a speech or audio model"),
        ("wav2vec2", "Wav2Vec2ForCTC", "is a speech or audio model"),
        ("vit", "ViTForImageClassification", "is a vision model"),
        ("clip", "CLIPModel", "is a vision model"),
        ("paligemma", "PaliGemmaForConditionalGeneration", "positions that do not come from position_ids"),
        ("bert", "BertForQuestionAnswering", "finds answers in a text"),
    ],
)
def test_the_refusal_says_what_the_model_is(tmp_path, family, architecture, cause):
    with pytest.raises(StartupError, match=cause):
        plan(tmp_path, family, architecture)


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs transformers 5")
def test_llama_4_is_planned_under_its_multimodal_class(tmp_path):
    text = SIZES | {"head_dim": 16, "num_local_experts": 2, "pad_token_id": 0}
    model = plan(tmp_path, "llama4", "Llama4ForConditionalGeneration", text_config=text).model
    assert model.runner == "paged"


def test_an_embedding_model_with_a_causal_config_is_recognized_by_its_pooling_module(tmp_path):
    plan(tmp_path, "qwen3", "Qwen3ForCausalLM", **SIZES)
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling"}]))
    with pytest.raises(StartupError, match="is an embedding model"):
        plan(tmp_path, "qwen3", "Qwen3ForCausalLM", **SIZES)


@pytest.mark.parametrize(
    ("family", "architecture", "fields"),
    [
        ("llama", "LlamaModel", {"tie_word_embeddings": True}),
        ("bert", "BertLMHeadModel", {"is_decoder": True}),
    ],
)
def test_a_generator_of_an_unusual_class_is_planned(tmp_path, family, architecture, fields):
    assert plan(tmp_path, family, architecture, **SIZES, **fields).model.layers == 2
