"""The 8-bit KV caches, in the CPU's kernel and in flat attention."""

import pytest
import torch

from families import BY_NAME
from references import Reference
from small_models import greedy, open_engine, run, save_family, save_model
from tgi_server.layers.attention.cache_codecs import ScaledCodec

TOLERANCES = {"int8": 0.1, "fp8_e4m3fn": 0.5, "fp8_e5m2": 0.7}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def max_error(engine, folder):
    request = greedy(0, 70, 20, score_prompt=True)
    [outputs] = run(engine, request)
    scores = [*outputs[0].prompt_scores, *(output.token for output in outputs)]
    expected = Reference(folder, attn_implementation="eager").logprobs(
        [request.prompt_ids[0], *(score.id for score in scores)]
    )
    return max(abs(score.logprob - each) for score, each in zip(scores, expected, strict=True))


@pytest.mark.parametrize("settings", [{"execution": "graphs"}, {"disable_custom_kernels": True}], ids=str)
@pytest.mark.parametrize("kind", TOLERANCES)
def test_it_has_the_planned_size_and_stays_close(llama, kind, settings):
    engine = open_engine(llama, kv_cache_dtype=kind, **settings)
    plan, caches = engine.plan, engine.executor.worker.runner.state.caches
    stored = sum(each.nbytes for cache in caches.values() for each in cache.tensors())
    [group] = plan.model.cache_groups
    assert stored * plan.limits.num_kv_blocks == plan.memory.kv_cache * plan.limits.cache_blocks(group)
    # A head of 16 float32 values becomes 16 codes and a scale.
    assert 64 * plan.memory.kv_cache == 18 * open_engine(llama).plan.memory.kv_cache
    assert 1e-3 < max_error(engine, llama) < TOLERANCES[kind]


@pytest.mark.parametrize("name", ["DeepSeek 3", "Gemma 2"])
def test_the_kernel_reads_8_bit_latents_and_windows(tmp_path, name):
    sizes = dict.fromkeys(("kv_lora_rank", "qk_rope_head_dim", "v_head_dim"), 16) if "Deep" in name else {}
    folder = save_family(tmp_path, BY_NAME[name], **sizes)
    engine = open_engine(folder, kv_cache_dtype="int8", execution="graphs")
    assert 1e-4 < max_error(engine, folder) < 0.3


@pytest.mark.parametrize("kind", TOLERANCES)
def test_neighbours_and_chunks_change_no_bit(llama, kind):
    whole, chunked = (
        open_engine(llama, execution="graphs", kv_cache_dtype=kind, max_batch_prefill_tokens=tokens)
        for tokens in (128, 13)
    )
    requests = [greedy(number, length, 8) for number, length in enumerate([98, 1, 15, 41, 66])]
    alone = [[output.token for output in run(whole, request)[0]] for request in requests]
    assert [[output.token for output in outputs] for outputs in run(chunked, *requests)] == alone


@pytest.mark.parametrize(("dtype", "error"), [(torch.int8, 0.01), (torch.float8_e4m3fn, 0.04)])
def test_vectors_of_any_magnitude_keep_their_precision(dtype, error):
    torch.manual_seed(0)
    codec, vectors = ScaledCodec(dtype), torch.randn(4, 128) * torch.tensor([[1e-12], [1], [1e4], [1e15]])
    decoded = codec.decode(codec.encode(vectors), torch.float32)
    assert ((decoded - vectors).norm(dim=1) < error * vectors.norm(dim=1)).all()
    assert not codec.decode(codec.encode(torch.zeros(1, 8)), torch.float32).any()
