"""Each kind of attention against transformers, on every path that computes it."""

import functools

import pytest
import torch
import transformers

import families
from peft_reference import adapted, save_adapter
from references import Reference
from shard_threads import serve_in_shards
from small_models import greedy, open_engine, open_with_adapters, random_prompt, run, save_family, token_ids
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.attention.backend import LayerWeights
from tgi_server.layers.attention.dense import matmul_attention, torch_attention, with_score_changes
from tgi_server.model.calibration import run_prompt
from tgi_server.model.loading import load_model
from tgi_server.planner.memory import cache_bytes_per_token
from tgi_server.protocol.errors import ConfigError
from training_runs import assert_matches_peft, losses, work, write_job

pytestmark = pytest.mark.parity

# Each feature's family, and changes to its config. None has experts here.
FEATURES = {
    "sinks": ("Granite SWA", {}),
    "chunks": ("Llama 4", {"moe_layers": []}),
    "shared KV": ("Gemma 4 E", {}),
    "ALiBi": ("MPT", {}),
    "latent": ("DeepSeek 3", {"first_k_dense_replace": 2}),
}
PATHS = {"flat": {"disable_custom_kernels": True}, "replay": {"execution": "graphs"}}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(feature):
        name, overrides = FEATURES[feature]
        return save_family(tmp_path_factory.mktemp("model"), families.BY_NAME[name], **overrides)

    return folder


def check_logprobs(engine, folder, requests, tolerance=1e-3, stock=None):
    stock = stock or Reference(folder, attn_implementation="eager")
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        wanted = stock.logprobs([*request.prompt_ids, *token_ids(outputs)])[-len(outputs) :]
        assert [output.token.logprob for output in outputs] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("feature", FEATURES)
def test_a_crowd_with_common_prefixes_matches_transformers(folders, feature, path):
    limits = {"max_total_tokens": 256, "max_batch_total_tokens": 512, "max_batch_size": 6}
    engine = open_engine(folders(feature), 2, **PATHS[path], **limits)
    lengths = [(0, 30), (70, 9), (0, 200), (70, 40), (0, 3), (70, 1), (0, 90), (40, 150), (0, 17), (70, 20)]
    requests = [
        greedy(n, 0, 12 + 5 * n % 31, prompt_ids=random_prompt(70, 99)[:common] + random_prompt(own, n))
        for n, (common, own) in enumerate(lengths)
    ]
    assert engine.plan.model.runner == "paged"
    check_logprobs(engine, folders(feature), requests)
    assert engine.status().prefix_hit_tokens


@pytest.mark.parametrize("feature", FEATURES)
def test_an_int8_cache_stays_close(folders, feature):
    engine = open_engine(folders(feature), kv_cache_dtype="int8")
    check_logprobs(engine, folders(feature), [greedy(0, 70, 8), greedy(1, 5, 8)], tolerance=0.1)


@pytest.mark.parametrize("feature", FEATURES)
def test_calibration_computes_the_stock_logits(folders, feature):
    engine_config = create_engine_config(Config.from_settings(model_id=folders(feature)))
    parts, prompt, logits = load_model(engine_config), random_prompt(70, 0), []
    parts.model.register_forward_hook(lambda _, args, output: logits.append(output.logits[0, :70]))
    run_prompt(parts, engine_config.structure.spec.cache_groups, engine_config.device, prompt)
    stock = Reference(folders(feature), attn_implementation="eager").model(torch.tensor([prompt]))
    torch.testing.assert_close(logits[-1], stock.logits[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("feature", FEATURES)
def test_training_matches_peft(folders, tmp_path, feature):
    model = folders(feature)
    targets = ["q_b_proj", "kv_b_proj"] if feature == "latent" else "all-linear"
    start = save_adapter(model, tmp_path / "start", target_modules=targets)
    folder, task = write_job(tmp_path / "job", start, max_steps=3)
    engine, _ = open_with_adapters(model, adapter_dir=".", fine_tuning=True, max_training_tokens=128)
    assert_matches_peft(model, folder, task, losses(work(engine, folder)))


@pytest.mark.parametrize("softcap", [None, 1.5])
@pytest.mark.parametrize("attention", [torch_attention, matmul_attention])
def test_a_sink_in_bfloat16_takes_its_share_of_the_softmax(attention, softcap):
    # Every score is 0 and every value is 1, so the output is the share that the sink leaves.
    query, ones = torch.zeros(1, 4, 9, 16).bfloat16(), torch.ones(1, 2, 9, 16).bfloat16()
    sinks, keys = torch.tensor([-3.0, 0.5, 4.0, 13.0]), torch.arange(1, 10)
    output = with_score_changes(attention, softcap, LayerWeights(sinks.bfloat16()))(
        query, ones, ones, None, 0.0243, False
    )
    wanted = keys / (keys + sinks.exp()[:, None])
    torch.testing.assert_close(output[0, :, :, 0].float(), wanted, rtol=0.01, atol=0)


def test_a_request_holds_only_the_blocks_of_its_current_chunk(folders):
    engine, held = open_engine(folders("chunks"), max_total_tokens=256), []
    engine.add(greedy(0, 150, 60))
    while engine.has_work:
        if engine.step().step.kind == "decode":
            held.append([pool.size - pool.num_free for pool in engine.kv_cache.pools])
    chunked, full = zip(*held[:-1], strict=True)
    assert min(full) >= 10
    # A sliding window of the same size would always need three.
    assert (min(chunked), max(chunked)) == (1, 3)


def cache_bytes(engine):
    """Returns the bytes that the caches hold for each token, after checking that the plan counts the same."""
    plan, caches = engine.plan, engine.executor.worker.runner.state.caches
    stored = {
        tensor.data_ptr(): tensor.nbytes // (plan.limits.cache_blocks(group) * plan.limits.block_size)
        for group in plan.model.cache_groups
        for layer in group.layers
        for tensor in caches[layer].tensors()
    }
    assert sum(stored.values()) == cache_bytes_per_token(plan.model, plan.device)
    return sum(stored.values())


def test_layers_that_share_keys_and_values_have_one_cache(folders):
    assert cache_bytes(open_engine(folders("shared KV"))) == 2 * 2 * (16 + 32) * 4


@pytest.mark.parametrize(("shared", "cause"), [(2, "earlier layers' keys"), (0, "the token ids")])
def test_a_pipeline_is_refused_where_a_stage_needs_more_than_hidden_states(tmp_path, shared, cause):
    folder = save_family(tmp_path, families.BY_NAME["Gemma 4 E"], num_kv_shared_layers=shared)
    config = Config.from_settings(model_id=folder, pipeline_parallel_size=2)
    with pytest.raises(ConfigError, match=f"--pipeline-parallel-size cannot be honoured.*{cause}"):
        create_engine_config(config, plan_only=True, rank_info=RankInfo(ParallelLayout.of(config)))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_latent_is_cached_once_for_all_heads(folders, path, dtype):
    engine = open_engine(folders("latent"), dtype=dtype, **PATHS[path])
    assert cache_bytes(engine) == 2 * (48 + 16) * 2
    check_logprobs(engine, folders("latent"), [greedy(0, 70, 8), greedy(1, 5, 8)], tolerance=0.1)


def test_an_absorbed_projection_is_not_quantized(folders):
    engine = open_engine(folders("latent"), quantize="int8")
    quantized = {name.rpartition(".")[2] for name in engine.plan.device.quantization.linears}
    assert quantized & {"q_b_proj", "kv_b_proj"} == {"q_b_proj"}
    check_logprobs(engine, folders("latent"), [greedy(0, 70, 8)], tolerance=0.2)


@pytest.mark.parametrize(("target", "kv_heads"), [("kv_a_proj_with_mqa", 1), ("kv_b_proj", 4)])
def test_only_an_adapter_on_the_up_projection_expands_the_cache(folders, tmp_path, target, kv_heads):
    adapter = save_adapter(model := folders("latent"), tmp_path, size=0.2, target_modules=[target])
    engine, versions = open_with_adapters(model, lora_adapters=(adapter,))
    assert [group.kv_heads for group in engine.plan.model.cache_groups] == [kv_heads]
    requests = [greedy(0, 50, 8, adapter=version) for version in versions.values()]
    check_logprobs(engine, model, requests, stock=adapted(model, adapter))


def test_an_expansion_that_is_not_a_plain_projection_is_cached_whole(folders, monkeypatch):
    folder = folders("latent")
    attention = transformers.models.deepseek_v3.modeling_deepseek_v3.DeepseekV3Attention
    stock = attention.expand_kv
    monkeypatch.setattr(attention, "expand_kv", lambda self, latent, rope: stock(self, latent.tanh(), rope))
    engine = open_engine(folder)
    assert [group.latent for group in engine.plan.model.cache_groups] == [None]
    check_logprobs(engine, folder, [greedy(0, 50, 8)])


@pytest.mark.parametrize("feature", FEATURES)
def test_two_ranks_match_transformers(folders, monkeypatch, feature):
    request = greedy(0, 70, 8)
    outputs, _ = serve_in_shards(folders(feature), 2, request, monkeypatch, execution="eager")
    stock = Reference(folders(feature), attn_implementation="eager")
    wanted = stock.logprobs([*request.prompt_ids, *token_ids(outputs)])[-len(outputs) :]
    assert [output.token.logprob for output in outputs] == pytest.approx(wanted, abs=1e-3)
