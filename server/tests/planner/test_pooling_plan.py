"""Pooling models plan from their configs, alone or within a generator's memory plan."""

import json
from pathlib import Path

import pytest

from model_configs import LLAMA_3_1_8B, config_folder
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.report import describe
from tgi_server.protocol.errors import StartupError

MODELS = Path(__file__).parents[4] / "shared" / "models"
BERT = {"model_type": "bert", "architectures": ["BertModel"]}
RERANKER = BERT | {"architectures": ["BertForSequenceClassification"], "num_labels": 1}


def plan(model_id, **settings):
    config = Config.from_settings(model_id=str(model_id), **{"device_memory": 96 * 2**30} | settings)
    rank_info = RankInfo(ParallelLayout.of(config))
    return create_engine_config(config, plan_only=True, rank_info=rank_info, may_pool=True).plan


@pytest.fixture
def folders(tmp_path):
    configs = {"llama": LLAMA_3_1_8B, "bert": BERT, "reranker": RERANKER}
    for name in configs:
        (tmp_path / name).mkdir()
    return {name: config_folder(tmp_path / name, config) for name, config in configs.items()}


@pytest.mark.skipif(not MODELS.is_dir(), reason="needs the real configs")
@pytest.mark.parametrize(
    ("name", "task", "max_tokens", "parameters"),
    [
        ("Qwen3-Embedding-8B", "embed", 8192, 7.57e9),
        ("bge-reranker-v2-m3", "rerank", 8192, 568e6),
        ("multilingual-e5-large", "embed", 512, 560e6),
    ],
)
def test_a_deployed_model_plans_as_what_it_is(name, task, max_tokens, parameters):
    planned = plan(MODELS / name)
    [own] = planned.pooling
    assert (planned.generates, own.spec.task, own.max_tokens) == (False, task, max_tokens)
    assert planned.memory.kv_cache == 0
    assert planned.memory.weights == pytest.approx(2 * parameters, rel=0.01)


def test_side_models_take_their_memory_from_the_kv_cache(folders):
    alone = plan(folders["llama"])
    shared = plan(folders["llama"], embedding_model=folders["bert"], reranker_model=folders["reranker"])
    assert shared.memory.pooling == sum(each.total_bytes for each in shared.pooling) > 4 * 108e6
    assert alone.memory.kv_cache - shared.memory.kv_cache == pytest.approx(shared.memory.pooling, rel=0.15)
    assert shared.memory.fits
    assert {"Embedding model", "Reranker"} <= dict(describe(shared)).keys()


def test_a_side_model_that_does_not_fit_is_named_in_the_refusal(folders):
    plan(folders["llama"], device_memory=30 * 2**30)
    Path(folders["bert"], "config.json").write_text(json.dumps(BERT | {"vocab_size": 10**7}))
    with pytest.raises(StartupError, match="pooling models"):
        plan(folders["llama"], embedding_model=folders["bert"], device_memory=30 * 2**30)


@pytest.mark.parametrize(
    ("model", "settings", "cause"),
    [
        ("llama", {"embedding_model": "reranker"}, "--embedding-model .* is not an embedding model"),
        ("llama", {"reranker_model": "bert"}, "--reranker-model .* is not a reranker"),
        ("llama", {"embedding_model": "/no/such/folder"}, "/no/such/folder"),
        ("bert", {"embedding_model": "bert"}, "--embedding-model.*has that task already"),
        ("bert", {"num_shard": 2}, "runs on one device. For several, give --data-parallel-size"),
        ("bert", {"speculate": 2}, "--speculate.*generates no text"),
        ("bert", {"max_input_tokens": 513}, "has 512 positions"),
        ("bert", {"model_task": "generate"}, "is an encoder"),
    ],
)
def test_a_launch_that_cannot_be_honoured_is_refused(folders, model, settings, cause):
    with pytest.raises(StartupError, match=cause):
        plan(folders[model], **{name: folders.get(value, value) for name, value in settings.items()})


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    with pytest.raises(StartupError, match="3 labels, and a reranker has one score"):
        plan(config_folder(tmp_path, RERANKER | {"num_labels": 3}))
