"""The engine's pooled results equal sentence-transformers', for each family and each kind of module."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from loopback_hub import loopback_hub, use_hub
from small_pooling_models import (
    LONGEST,
    TEXTS,
    WIDTH,
    open_pooling_engine,
    pooled,
    save_embedder,
    save_reranker,
    save_stock,
)
from tgi_server.config.config import Config
from tgi_server.entrypoints.export import export
from tgi_server.model.files.weight_files import SAFETENSORS
from tgi_server.protocol.errors import StartupError
from tgi_server.tools import download

PAIRS = [(TEXTS[1], text) for text in TEXTS[:-1]]


def check_embeddings(folder, **settings):
    engine = open_pooling_engine(folder, **settings)
    info, results = engine.info.pooling["embed"], pooled(engine, "embed", TEXTS)
    if info.normalizes:
        results /= np.linalg.norm(results, axis=1, keepdims=True)
    expected = SentenceTransformer(folder).encode(TEXTS, batch_size=1)
    np.testing.assert_allclose(results, expected, atol=1e-4)
    assert (info.dimensions, info.max_tokens) == (expected.shape[1], LONGEST)


@pytest.mark.parametrize(
    ("family", "mode"),
    [
        ("bert", "cls"),
        ("distilbert", "mean"),
        ("mpnet", "mean"),
        ("xlm-roberta", "mean"),
        ("modernbert", "mean"),
        ("qwen3", "lasttoken"),
        ("mistral", "weightedmean"),
        ("bert", ("max", "mean_sqrt_len_tokens")),
    ],
)
def test_an_embedding_is_that_of_sentence_transformers(tmp_path, family, mode):
    check_embeddings(save_embedder(tmp_path, family, mode))


def test_dense_layers_and_normalization_run_in_their_order(tmp_path):
    torch.manual_seed(0)
    linear = modules.Dense(24, 10, bias=False, activation_function=torch.nn.Identity())
    later = modules.Dense(WIDTH, 24), modules.Normalize(), linear, modules.Normalize()
    check_embeddings(save_embedder(tmp_path, later=later))


def test_the_flags_of_earlier_releases_choose_the_pooling(tmp_path):
    folder = save_embedder(tmp_path)
    flags = {
        "pooling_mode_mean_tokens": True,
        "pooling_mode_cls_token": True,
        "pooling_mode_max_tokens": False,
    }
    Path(folder, "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    check_embeddings(folder)


@pytest.mark.parametrize("mode", ["mean", "cls"])
def test_a_prompt_can_be_left_out_of_the_pooling(tmp_path, mode):
    folder, prompt = save_embedder(tmp_path, mode=mode, include_prompt=False), "q r "
    engine = open_pooling_engine(folder)
    results = pooled(engine, "embed", [prompt + text for text in TEXTS[:-1]], skipped_tokens=3)
    np.testing.assert_allclose(
        results, SentenceTransformer(folder).encode(TEXTS[:-1], prompt=prompt), atol=1e-4
    )
    assert not engine.info.pooling["embed"].pools_prompt


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_a_model_without_those_files_is_pooled_as_sentence_transformers_would(tmp_path, family):
    folder = save_stock(
        tmp_path, family, "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    )
    results = pooled(open_pooling_engine(folder, model_task="pooling"), "embed", TEXTS)
    np.testing.assert_allclose(results, SentenceTransformer(folder).encode(TEXTS, batch_size=1), atol=1e-4)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta", "modernbert", "qwen3"])
def test_a_score_is_that_of_a_cross_encoder(tmp_path, family):
    folder = save_reranker(tmp_path, family)
    engine = open_pooling_engine(folder)
    scores = torch.tensor(pooled(engine, "rerank", PAIRS)).sigmoid()[:, 0]
    np.testing.assert_allclose(scores, CrossEncoder(folder).predict(PAIRS, batch_size=1), atol=1e-4)
    assert engine.info.pooling["rerank"].applies_sigmoid


def test_a_result_does_not_depend_on_the_other_inputs_of_its_step(tmp_path):
    engine = open_pooling_engine(save_embedder(tmp_path))
    alone = np.concatenate([pooled(engine, "embed", [text]) for text in TEXTS])
    np.testing.assert_allclose(pooled(engine, "embed", TEXTS * 3), np.tile(alone, (3, 1)), atol=1e-5)


def test_an_input_may_fill_the_positions_that_roberta_can_use(tmp_path):
    engine = open_pooling_engine(save_stock(tmp_path, "xlm-roberta", max_position_embeddings=LONGEST + 2))
    assert engine.info.pooling["embed"].max_tokens == LONGEST
    assert np.isfinite(pooled(engine, "embed", TEXTS[-1:])).all()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("modules.json", '[{"type": "custom_st.Transformer"}]', "custom_st.Transformer.*not run here"),
        ("modules.json", "[{", "modules.json cannot be read"),
        ("1_Pooling/config.json", None, "has no 1_Pooling/config.json"),
        ("1_Pooling/config.json", '{"pooling_mode": "median"}', "config.json cannot be used.*median"),
        ("config_sentence_transformers.json", '{"model_type": "SparseEncoder"}', "no single dense vector"),
        ("2_Dense/model.safetensors", None, "no weights for its dense layer"),
    ],
)
def test_files_that_would_not_be_followed_are_refused(tmp_path, name, content, cause):
    path = Path(save_embedder(tmp_path, later=[modules.Dense(WIDTH, 8)]), name)
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(StartupError, match=cause):
        open_pooling_engine(str(tmp_path / "model"))


def test_the_fingerprint_follows_the_modules_and_their_weights(tmp_path):
    def fingerprint(name, seed, mode):
        torch.manual_seed(seed)
        folder = save_embedder(tmp_path / name, mode=mode, later=[modules.Dense(WIDTH, 8)])
        return open_pooling_engine(folder).info.pooling["embed"].fingerprint

    first = fingerprint("first", 0, "mean")
    assert first == fingerprint("copy", 0, "mean")
    assert first not in (fingerprint("retrained", 1, "mean"), fingerprint("other mode", 0, "cls"))


def test_a_downloaded_model_has_all_its_modules_without_the_hub(tmp_path, monkeypatch):
    folder = Path(save_embedder(tmp_path, later=[modules.Dense(WIDTH, 8)]))
    files = {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    with loopback_hub("team/embedder", "a" * 40, files) as hub:
        use_hub(monkeypatch, hub, tmp_path / "cache")
        download._download_model(Config.from_settings(model_id="team/embedder"), (SAFETENSORS,))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    results = pooled(open_pooling_engine("team/embedder"), "embed", TEXTS)
    np.testing.assert_allclose(results, SentenceTransformer(str(folder)).encode(TEXTS), atol=1e-4)


@pytest.mark.release
def test_an_artifact_of_a_pooling_model_is_refused(tmp_path):
    config = Config.from_settings(model_id=save_embedder(tmp_path))
    with pytest.raises(StartupError, match="an artifact holds only a model that does"):
        asyncio.run(export(config, tmp_path / "artifact", None))
