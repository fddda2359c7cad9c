"""Flat attention, which the cards run, against transformers: slices, tiles, windows and precision."""

import pytest
import torch
from msgspec.structs import replace

from references import Reference
from sample_facts import FLAT, LLAMA_7B
from small_models import greedy, open_engine, random_prompt, run, save_model
from tgi_server.config.config import Config
from tgi_server.engine.step import Chunk
from tgi_server.layers.attention.dense import matmul_attention
from tgi_server.layers.attention.flat import FlatAttention
from tgi_server.layers.attention.token_layout import TokenLayout, flat_block_table
from tgi_server.planner import attention_shapes
from tgi_server.planner.buckets import Bucket
from tgi_server.planner.planner import plan_limits
from tgi_server.planner.specs import KVCacheSpec

MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 21},
    "gemma2": {"sliding_window": 18, "head_dim": 16, "query_pre_attn_scalar": 16},
}


@pytest.mark.parametrize("family", MODELS)
def test_a_crowd_with_common_prefixes_matches_transformers(tmp_path, monkeypatch, family):
    monkeypatch.setattr(attention_shapes, "MAX_TILE_PAIRS", 40 * 100)  # so that long contexts take several
    folder = save_model(tmp_path, family, **MODELS[family])
    limits = {"max_total_tokens": 256, "max_batch_total_tokens": 1024, "max_batch_size": 6}
    engine, steps = open_engine(folder, 2, disable_custom_kernels=True, **limits), []
    submit, runner = engine.executor.submit, engine.executor.worker.runner
    monkeypatch.setattr(engine.executor, "submit", lambda step: steps.append(step) or submit(step))
    lengths = [(0, 30), (70, 9), (0, 200), (70, 40), (0, 3), (70, 1), (0, 90), (40, 150), (0, 17), (70, 20)]
    requests = [
        greedy(n, 0, 12 + 5 * n % 31, prompt_ids=random_prompt(70, 99)[:common] + random_prompt(own, n))
        for n, (common, own) in enumerate(lengths)
    ]
    stock = Reference(folder, attn_implementation="eager")
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        wanted = stock.logprobs([*request.prompt_ids, *(output.token.id for output in outputs)])
        assert [output.token.logprob for output in outputs] == pytest.approx(
            wanted[-len(outputs) :], abs=1e-3
        )

    plan, buckets = engine.plan, {step.bucket for step in steps}
    tiles = [
        attention_shapes.query_tiles(bucket, plan.model.cache_groups[-1], plan.limits, keeps_scores=False)
        for bucket in buckets
        if bucket.kind == "prefill"
    ]
    if family != "mistral":  # whose window is too short for several tiles, and soon leaves the prefix
        assert any(len(each.ends) > 1 for each in tiles)
        assert any(step.bucket.sliced and step.unpadded.gathered for step in steps)
        assert any(step.bucket.shared for step in steps)
    assert all((each.places != range(len(each.places))).any() for each in runner.placements)
    assert engine.status().prefix_hit_tokens


def attend(group, dtype, query, key, value):
    """Prefills all but the last token, decodes that one, and returns all the outputs."""
    config = Config.from_settings(model_id="m", max_total_tokens=128, max_batch_total_tokens=128)
    device = replace(FLAT, activation_dtype=dtype)
    attention = FlatAttention(plan_limits(config, LLAMA_7B, FLAT), device, matmul_attention)
    cache, outputs, last = attention.allocate(group, getattr(torch, dtype), "cpu"), [], len(query) - 1
    for bucket, span in (
        (Bucket("prefill", last), range(last)),
        (Bucket("decode", 1, 1), range(last, last + 1)),
    ):
        chunks = [Chunk(request_id=0, slot=0, start=span[0], token_ids=tuple(span), block_tables=((0,),))]
        arrays = attention.build_metadata(bucket, group, TokenLayout.of(chunks), flat_block_table(chunks, 0))
        metadata = {name: torch.from_numpy(arrays[name]) for name in attention.metadata_sizes(bucket, group)}
        prepared = attention.prepare(bucket, group, metadata, torch.tensor(span))
        inputs = (each[span[0] : span.stop].to(getattr(torch, dtype)) for each in (query, key, value))
        outputs.append(attention.attend(cache, prepared, *inputs, 0.25).float())
    return outputs


@pytest.mark.parametrize("float32_scores", [False, True])
def test_scores_in_the_thousands_need_float32(float32_scores):
    torch.manual_seed(0)
    query, key, value = torch.randn(3, 60, 2, 16).bfloat16().float()
    query[..., 0] = key[..., 0] = 100  # as a large bias does, this adds the same to every score
    group = KVCacheSpec(layers=(0,), heads=2, kv_heads=2, head_dim=16, float32_scores=float32_scores)
    pairs = zip(*(attend(group, dtype, query, key, value) for dtype in ("bfloat16", "float32")), strict=True)
    assert [bool((ours - exact).abs().max() < 0.03) for ours, exact in pairs] == [float32_scores] * 2


@pytest.mark.parametrize(("family", "expected"), [("qwen2", True), ("llama", False)])
def test_qwen_2_gets_float32_scores(tmp_path, family, expected):
    [group] = open_engine(save_model(tmp_path, family)).plan.model.cache_groups
    assert group.float32_scores == expected
