"""The cost model's figures are counted and not timed, so they can be tested."""

import functools
import json

import pytest
import transformers

from gaudi import run_on_card
from model_configs import LLAMA_3_1_8B, LLAMA_3_1_70B, config_folder
from small_models import save_model
from tgi_benchmark.cli import main
from tgi_benchmark.cost.baseline import OnePromptPacking, baseline_plan
from tgi_benchmark.cost.figures import fp8_cache_gain
from tgi_benchmark.cost.operator_trace import StepTracer
from tgi_benchmark.cost.padding_loss import padding_loss
from tgi_benchmark.cost.traffic import make_traces, modelled_throughput
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.attention_shapes import query_tiles
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import make_plan
from tgi_server.platforms.hpu.fp8.operators import FP8, Fp8Codec
from tgi_server.platforms.hpu.spec import hpu_spec

GIB = 2**30
GEMMA_3_27B = {
    "model_type": "gemma3_text",
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 62,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 128,
    "sliding_window": 1024,
    "vocab_size": 262208,
    "max_position_embeddings": 131072,
}
MIXTURE = LLAMA_3_1_8B | {"model_type": "mixtral", "num_hidden_layers": 2, "num_local_experts": 8}
MODELS = {"8B": (LLAMA_3_1_8B, 1), "70B": (LLAMA_3_1_70B, 4), "Gemma": (GEMMA_3_27B, 1), "MoE": (MIXTURE, 1)}
# These have two layers without experts, so that attention is most of their work at a long context.
_DENSE = {"num_hidden_layers": 2, "vocab_size": 32000, "max_position_embeddings": 131072, "pad_token_id": 0}
_TWO_TYPES = {"layer_types": ["sliding_attention", "full_attention"]}
if not transformers.__version__.startswith("4."):
    MODELS |= {
        "sinks": (_DENSE | _TWO_TYPES | {"model_type": "granite_swa"}, 1),
        "chunks": (_DENSE | {"model_type": "llama4_text", "moe_layers": [], "no_rope_layers": [1, 0]}, 1),
        "latent": (
            _DENSE | {"model_type": "deepseek_v3", "num_attention_heads": 16, "num_key_value_heads": 16},
            1,
        ),
    }


@pytest.fixture(scope="module")
def on_paper(tmp_path_factory):
    @functools.cache
    def open_config(name):
        model, cards = MODELS[name]
        config = Config.from_settings(
            model_id=config_folder(tmp_path_factory.mktemp("model"), model),
            device_memory=96 * GIB,
            num_shard=cards,
            random_weights=True,
            max_total_tokens=131072,
        )
        return create_engine_config(config, plan_only=True, rank_info=RankInfo(ParallelLayout.of(config)))

    return open_config


def replan(engine_config, memory=96 * GIB, **settings):
    config, model = engine_config.config.with_settings(**settings), engine_config.plan.model
    return make_plan(config, model, hpu_spec(config, model, memory))


@pytest.mark.parametrize("name", MODELS)
def test_the_formula_agrees_with_the_operator_trace_at_full_size(on_paper, name):
    tracer = StepTracer(on_paper(name))
    for bucket in (
        Bucket("prefill", 2048),
        Bucket("prefill", 64, 30),
        Bucket("prefill", 2048, 1024),
        Bucket("decode", 1, 8),
        Bucket("decode", 128, 1024),
        Bucket("decode", 32, 1024, sliced=1016),
        Bucket("decode", 128, 256, sliced=248, shared=32),
        Bucket("decode", 32, 1024, sliced=1016, drafts=3),
    ):
        formula, counted = tracer.compare(bucket)
        assert formula.flops == pytest.approx(counted.flops, rel=0.01), bucket
        assert formula.bytes == pytest.approx(counted.bytes, rel=0.1), bucket
        assert formula.sent_bytes == pytest.approx(counted.sent_bytes, rel=0.01), bucket
        assert formula.launches == pytest.approx(counted.launches, abs=2), bucket


@pytest.mark.release
def test_drafts_add_little_to_the_bytes_that_a_long_context_takes(on_paper):
    tracer = StepTracer(on_paper("8B"))
    plain, verifying, listed_again = (
        tracer.compare(bucket)[1].bytes
        for bucket in (
            Bucket("decode", 8, 2048, sliced=2040),
            Bucket("decode", 32, 2048, sliced=2040, drafts=3),
            Bucket("decode", 32, 4 * 2048, sliced=2040),
        )
    )
    assert verifying < 1.6 * plain < listed_again / 4


def trace_with_an_fp8_cache(folder):
    from habana_frameworks.torch import _fp8

    settings = {"device_memory": 96 * GIB, "random_weights": True, "kv_cache_dtype": "fp8_e4m3fn"}
    engine_config = create_engine_config(Config.from_settings(model_id=folder, **settings), plan_only=True)
    tracer = StepTracer(engine_config, Fp8Codec(FP8, _fp8.largest(FP8), multiplies=True))
    buckets = (
        Bucket("decode", 16, 3008, 3000),
        Bucket("decode", 128, 1024),
        Bucket("decode", 128, 256, 248, 32),
    )
    return [[(each.bytes, each.fp8_flops, each.flops) for each in tracer.compare(each)] for each in buckets]


def test_the_formula_agrees_with_the_trace_of_the_cards_fp8_products(tmp_path):
    for formula, counted in run_on_card(trace_with_an_fp8_cache, config_folder(tmp_path, LLAMA_3_1_8B)):
        assert formula == pytest.approx(counted, rel=0.02)
        assert all(counted)


@pytest.mark.parametrize("card", ["Gaudi 2", "Gaudi 3"])
def test_an_fp8_cache_speeds_up_long_decodes_by_half(tmp_path, card):
    assert 1.5 <= fp8_cache_gain(config_folder(tmp_path, LLAMA_3_1_8B), card, 1)["Speed-up"] < 2


@pytest.mark.parametrize(
    ("settings", "stored"),
    [({"quantize": "fp8"}, {}), ({}, {"quantization_config": {"quant_method": "fp8"}})],
    ids=["flag", "checkpoint"],
)
def test_fp8_experts_do_about_their_ideal_flops(tmp_path, settings, stored):
    folder = config_folder(tmp_path, MIXTURE | {"num_hidden_layers": 4} | stored)
    config = Config.from_settings(model_id=folder, device_memory=96 * GIB, **settings)
    work = create_engine_config(config, plan_only=True).plan.cost.work(Bucket("prefill", 2048))
    attention, two_experts = 2 * 4096 * (4096 + 1024), 2 * 3 * 4096 * 14336
    ideal = 2 * 2048 * 4 * (attention + two_experts)
    assert work.fp8_flops == pytest.approx(ideal, rel=0.01)
    assert work.flops + work.fp8_flops < 1.2 * ideal


def test_in_the_trace_a_sliced_block_moves_about_a_third_of_a_gathered_ones_bytes(on_paper):
    tracer = StepTracer(on_paper("8B"))
    buckets = Bucket("decode", 32, 8), Bucket("decode", 32, 1008, 1000), Bucket("decode", 32, 1008)
    base, sliced, gathered = (tracer.compare(bucket)[1].bytes for bucket in buckets)
    block = 2 * 32 * 128 * 8 * 128 * 2
    assert 1 < (sliced - base) / 1000 / block < 1.2
    assert 3 < (gathered - base) / 1000 / block < 3.2


@pytest.mark.parametrize("name", ["8B", "70B"])
@pytest.mark.parametrize("memory", [96 * GIB, 128 * GIB], ids=["Gaudi 2", "Gaudi 3"])
@pytest.mark.parametrize("context", [4096, 32768, 131072])
def test_padding_costs_little(on_paper, name, memory, context):
    loss = padding_loss(replan(on_paper(name), memory, max_total_tokens=context))
    assert 1 < loss["Decode, geometric mean"] <= 1.15
    assert loss["Decode, worst"] <= 1.4
    assert 1 < max(loss["Whole prompts, mean"], loss["Later turns, mean"]) <= 1.3
    assert loss["Buckets"] <= 96


def test_the_scheduler_is_ahead_of_the_baseline_on_every_trace(on_paper):
    plan = replan(on_paper("8B"), max_total_tokens=32768)
    for trace in make_traces(32768, 60, seed=0).values():
        assert modelled_throughput(plan, trace) > modelled_throughput(
            baseline_plan(plan), trace, OnePromptPacking
        )


def test_the_baseline_has_vllm_gaudis_sizes(on_paper):
    buckets = baseline_plan(replan(on_paper("8B"), max_total_tokens=4096)).buckets
    queries = {128, 256, 384, 512, 768, 896, 1280, 1664, 2048}
    assert {bucket.tokens for bucket in buckets.prefill} == queries
    assert {bucket.tokens for bucket in buckets.decode} == {1, 2, 4, 8, 12, 22, 40, 72, 128}
    assert not any(bucket.sliced for bucket in buckets.decode)


def test_gemma_3_27b_plans_at_128k_on_one_gaudi_2(on_paper):
    plan = on_paper("Gemma").plan
    assert plan.memory.fits
    assert plan.limits.max_total_tokens == 131072


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_no_mask_plane_reaches_2_gib(on_paper, dtype):
    plan = replan(on_paper("8B"), max_total_tokens=65536, max_batch_prefill_tokens=16384, dtype=dtype)
    tiles = [
        query_tiles(each, plan.model.cache_groups[0], plan.limits, False) for each in plan.buckets.prefill
    ]
    largest = max(queries * keys for each in tiles if not each.is_causal for queries, keys in each.planes)
    assert GIB // 4 < largest * plan.cost.itemsize < 2 * GIB


@pytest.mark.release
@pytest.mark.parametrize(
    ("words", "table", "rows"),
    [
        (
            ["cost", "--requests", "20", "--max-total-tokens", "1024"],
            "Modelled throughput over the baseline's",
            ["Gaudi 2, 1024", "Gaudi 3, 1024"],
        ),
        (["buckets", "--runs", "1"], "Decode of 16 streams of 1000 tokens", ["Limit 1152", "Limit 32768"]),
    ],
)
def test_the_mode_stores_its_tables(tmp_path, words, table, rows):
    folder, output = save_model(tmp_path / "model", max_position_embeddings=1024), tmp_path / "results.json"
    assert main([*words, "--model-id", folder, "--output", str(output)]) == 0
    figures = json.loads(output.read_text())["figures"][table]
    assert list(figures) == rows
    assert all(value > 0 for row in figures.values() for value in row.values())
