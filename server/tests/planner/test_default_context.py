"""The context that a launch gets when it gives no --max-total-tokens."""

import json
import shutil
from pathlib import Path

import pytest
import transformers
from packaging.version import Version

from model_configs import LLAMA_3_1_8B, config_folder
from references import Reference
from small_models import SIZES, greedy, run, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config

GIB = 2**30
LONG = SIZES | {"model_type": "llama", "max_position_embeddings": 20_000}
LLAMA_4 = LONG | {
    "model_type": "llama4_text",
    "max_position_embeddings": 10 * 2**20,
    "head_dim": 16,
    "intermediate_size_mlp": 48,
    "num_local_experts": 2,
    "no_rope_layers": [1, 0],
    "pad_token_id": 0,
}
STORED_ARTIFACT = Path(__file__).parents[3] / "integration-tests" / "stored" / "0.1.0" / "artifact"


def plan(folder, config_json, **settings):
    settings = {"model_id": config_folder(folder, config_json), "device_memory": 96 * GIB} | settings
    return create_engine_config(Config.from_settings(**settings), plan_only=True).plan


@pytest.mark.parametrize(
    ("settings", "context"),
    [
        ({}, 20_000),
        ({"max_batch_size": 4, "block_size": 64}, 20_000),
        ({"max_total_tokens": 9000}, 9000),
        ({"max_input_tokens": 1000}, 4096),
        ({"max_input_tokens": 5000}, 6024),
        ({"max_batch_prefill_tokens": 1000}, 4096),
        ({"max_batch_total_tokens": 50_000}, 4096),
    ],
)
def test_the_context_is_the_models_own_only_without_a_token_limit(tmp_path, settings, context):
    assert plan(tmp_path, LONG, **settings).limits.max_total_tokens == context


def test_the_context_is_the_most_that_fits(tmp_path):
    config_json = LLAMA_3_1_8B | {"num_hidden_layers": 2}
    limits = plan(tmp_path, config_json, device_memory=6 * GIB).limits
    assert 4096 < limits.max_total_tokens == limits.max_batch_total_tokens < 131_072


def test_the_fallback_runner_keeps_a_short_context(tmp_path):
    result = plan(tmp_path, LONG | {"model_type": "falcon", "alibi": True})
    assert (result.model.uses_fallback, result.model.max_positions) == (True, 20_000)
    assert result.limits.max_total_tokens == 4096


@pytest.mark.skipif(Version(transformers.__version__) < Version("4.56.1"), reason="Llama 4 is refused")
@pytest.mark.parametrize(("chunk", "floor"), [(8192, 8192), (6000, 8192), (8192, 6000)])
def test_the_context_ends_where_the_paged_runner_would_differ(tmp_path, chunk, floor):
    result = plan(tmp_path, LLAMA_4 | {"attention_chunk_size": chunk, "floor_scale": floor})
    longest = floor if transformers.__version__.startswith("4.") else 2**20
    assert (result.model.runner, result.limits.max_total_tokens) == ("paged", longest)


def test_an_artifact_whose_limits_do_not_apply_keeps_a_short_context(tmp_path):
    from tgi_server.model.artifacts.manifest import read_manifest, write_manifest

    folder = Path(shutil.copytree(STORED_ARTIFACT, tmp_path / "artifact"))
    manifest, path = read_manifest(folder), folder / "model" / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_position_embeddings": 20_000}))
    (folder / "manifest.json").unlink()
    write_manifest(folder, manifest)
    settings = {"device": "hpu", "device_memory": 96 * GIB, "compile_cache": str(tmp_path / "cache")}

    def context(model):
        config = Config.from_settings(model_id=str(model), **settings)
        return create_engine_config(config, plan_only=True).plan.limits.max_total_tokens

    assert (context(folder), context(folder / "model")) == (4096, 20_000)


@pytest.mark.parametrize(
    ("family", "changes", "context"),
    [
        ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}}, 256),
        (
            "phi3",
            {
                "pad_token_id": 0,
                "original_max_position_embeddings": 64,
                "rope_scaling": {"type": "longrope", "short_factor": [1.5] * 8, "long_factor": [40.0] * 8},
            },
            64,
        ),
    ],
)
def test_rope_that_depends_on_the_length_gives_short_requests_their_own_answers(
    tmp_path, family, changes, context
):
    folder = save_model(tmp_path, family, **changes)
    config = Config.from_settings(model_id=folder, dtype="float32", execution="eager", warmup="off")
    engine = create_engine(create_engine_config(config))
    assert engine.plan.limits.max_total_tokens == context
    [outputs] = run(engine, request := greedy(1, 30, 8))
    expected = Reference(folder).logprobs([*request.prompt_ids, *token_ids(outputs)])[-8:]
    assert [output.token.logprob for output in outputs] == pytest.approx(expected, abs=2e-3)
