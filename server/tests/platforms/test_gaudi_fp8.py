"""Tests of --quantize fp8 and --kv-cache-dtype, on the Gaudi test double."""

import os

import pytest
import torch

from fp8_reference import dequantized_model, errors
from gaudi import environment, run_on_card
from small_models import open_engine, random_prompt, run, save_model, token_ids
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import Request

FEW_BUCKETS = {
    "block_size": 16,
    "max_total_tokens": 48,
    "max_batch_prefill_tokens": 16,
    "max_batch_total_tokens": 96,
    "max_batch_size": 2,
    "batch_bucket_size": 2,
    "prefill_batch_bucket_size": 2,
    "pad_sequence_to_multiple_of": 16,
    "prefix_caching": False,
}
PROMPT_LENGTHS = (3, 21, 5, 9, 18, 4, 7)


def mode_variables(execution):
    """Returns the mode's variable, which must be set up front because this module imports torch."""
    return {"PT_HPU_LAZY_MODE": "1" if execution == "graphs" else "0"}


def serve(folder, settings):
    """Warms up an engine and runs a batch. Returns the engine, the answers and the card's counters."""
    engine = open_engine(folder, **{"dtype": "float32", "warmup": "full"} | FEW_BUCKETS | settings)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    requests = [
        Request(id=seed, prompt_ids=random_prompt(length, seed), max_new_tokens=4, ignore_eos=True)
        for seed, length in enumerate(PROMPT_LENGTHS)
    ]
    answers = [
        (request.prompt_ids, token_ids(outputs), [output.token.logprob for output in outputs])
        for request, outputs in zip(requests, run(engine, *requests), strict=True)
    ]
    status = engine.status()
    return engine, {"answers": answers, "stalls": [status.serving_compilations, status.cpu_fallbacks]}


def observe(folder, settings):
    engine, observed = serve(folder, settings)
    runner = engine.executor.worker.runner
    parts, state, memory = runner.forward.parts, runner.state, engine.plan.memory
    weights = {*parts.model.parameters(), *parts.layers.parameters()}
    codes = [weight.float() for weight in weights if weight.dtype == torch.float8_e4m3fn]
    limits, [group] = engine.plan.limits, engine.plan.model.cache_groups
    stored = sum(part.nbytes for cache in state.caches.values() for part in cache.tensors())
    return observed | {
        "channel peaks": torch.cat([each.abs().amax(1) for each in codes]).unique().tolist(),
        "head": str(parts.model.lm_head.weight.dtype),
        "weight bytes": [sum(weight.nbytes for weight in weights), memory.weights],
        "cache bytes": [stored * limits.num_kv_blocks // limits.cache_blocks(group), memory.kv_cache],
        "cache": observe_cache(runner._device, engine.plan),
        "linear": observe_linear(runner._device, engine.plan),
    }


def observe_cache(device, plan):
    """Runs one prefill of two requests, where the first has large keys and the second an infinite one."""
    from tgi_server.engine.step import Chunk, Step
    from tgi_server.layers.attention.token_layout import TokenLayout, flat_block_table
    from tgi_server.planner.buckets import Bucket

    attention, group = device.make_attention(plan.limits), plan.model.cache_groups[0]
    cache = attention.allocate(group, torch.float32, device.torch_device)
    chunks = tuple(
        Chunk(request_id=n, slot=n, start=0, token_ids=(5, 6), block_tables=((n,),)) for n in (0, 1)
    )
    step = Step(bucket=Bucket("prefill", 4, 1), chunks=chunks, sample_rows=0)
    arrays = attention.build_metadata(step.bucket, group, TokenLayout.of(chunks), flat_block_table(chunks, 0))
    metadata = {name: device.upload(arrays[name]) for name in attention.metadata_sizes(step.bucket, group)}
    prepared = attention.prepare(step.bucket, group, metadata, torch.arange(4) % 2)
    key = torch.tensor([1e6, -1e6, 1, torch.inf])[:, None, None].expand(4, group.kv_heads, group.head_dim)
    output = attention.attend(cache, prepared, torch.ones(4, group.heads, group.head_dim), key, key, 1e-6)
    codes, scales = (
        each.float().unflatten(0, (-1, group.kv_heads, 16))[:2, 0, :2, 0].flatten()
        for each in (cache.keys, cache.scales)
    )
    return {
        "codes": codes.tolist(),
        "stored": (codes * scales).tolist(),
        "finite": output.isfinite().flatten(1).all(1).tolist(),
    }


def observe_linear(device, plan):
    """Runs a row in bfloat16, both alone and batched with rows that are huge, zero and NaN."""
    torch.manual_seed(0)
    weight, row = torch.randn(24, 32).bfloat16(), torch.randn(1, 32).bfloat16()
    weight[3] = 0
    layer = device.linear_method.quantize("layer", weight, torch.ones(24).bfloat16())
    batched = layer(torch.cat([row, row * 1e30, row * 0, row * torch.nan]))
    return {
        "same among others": torch.equal(batched[:1], layer(row)),
        "finite": batched.isfinite().all(1).tolist(),
        "zeros give the bias": bool((batched[2] == 1).all() and (batched[:3, 3] == 1).all()),
        "unpacks": torch.allclose(layer.unpack(), weight.float(), rtol=2**-4, atol=1e-4),
    }


@pytest.mark.parametrize(
    ("card", "execution", "family", "largest", "cache"),
    [
        ("GAUDI2", "graphs", "llama", 240, ("e4m3fn", 240)),
        pytest.param("GAUDI3", "compile", "llama", 448, ("e4m3fn", 448), marks=pytest.mark.release),
        pytest.param("GAUDI2", "eager", "gpt2", 240, ("e5m2", 57344), marks=pytest.mark.release),
    ],
)
def test_fp8_matches_the_dequantized_model_in_the_cards_range(
    tmp_path, card, execution, family, largest, cache
):
    folder, (cache_format, cache_largest) = save_model(tmp_path / "model", family), cache
    settings = {"quantize": "fp8", "kv_cache_dtype": f"fp8_{cache_format}", "execution": execution}
    # Without this, decode also rounds its queries and weights, which test_gaudi_quantized.py checks.
    settings["disable_custom_kernels"] = True
    observed = run_on_card(observe, folder, settings, variables=mode_variables(execution), name=card)

    def median_error(*rounding):
        # The maximum would be unstable: a last-bit difference can move a value to the next FP8 code.
        return errors(dequantized_model(folder, *rounding), observed["answers"]).median()

    cache_rounding = (cache_largest, getattr(torch, f"float8_{cache_format}"))
    assert median_error(largest, cache_rounding) < 1e-4
    assert median_error(240 + 448 - largest, cache_rounding) > 3e-3
    assert median_error(largest) > 3e-3
    assert observed["stalls"] == [0, 0]

    assert observed["channel peaks"] == [largest]
    assert observed["head"] == "torch.float32"
    assert observed["cache"] == {
        "codes": [cache_largest, -cache_largest, cache_largest, 0],
        "stored": pytest.approx([1e6, -1e6, 1, 0], rel=2**-8),
        "finite": [1, 1, 1, 0],
    }
    assert observed["linear"] == {
        "same among others": True,
        "finite": [True, True, True, False],
        "zeros give the bias": True,
        "unpacks": True,
    }
    for held, planned in (observed["weight bytes"], observed["cache bytes"]):
        assert held == planned


def refusals(folder, cases):
    from habana_frameworks import CARD

    messages = []
    for card, settings in cases:
        CARD["name"] = card
        with pytest.raises(StartupError) as refusal:
            open_engine(folder, **settings)
        messages.append(str(refusal.value))
    return messages


def test_what_a_card_cannot_do_is_refused_before_the_weights_load(tmp_path):
    folder = save_model(tmp_path / "model")
    (tmp_path / "model" / "model.safetensors").unlink()
    (tmp_path / "measured.json").write_text(f'{{"dump_stats_path": "{tmp_path}/measure"}}')
    (tmp_path / "unit.json").write_text('{"scale_method": "unit_scale"}')
    (tmp_path / "neural_compressor.py").write_text("")  # hides one that is installed
    cases = [
        ("GAUDI", {"quantize": "fp8"}, "--quantize fp8 cannot be honoured: this card, a GAUDI, has no FP8"),
        ("GAUDI", {"kv_cache_dtype": "fp8_e5m2"}, "--kv-cache-dtype fp8_e5m2 cannot be honoured"),
        ("GAUDI2", {"quantize": "fp8", "dtype": "float16"}, "--dtype bfloat16"),
        ("GAUDI2", {"quant_config": str(tmp_path / "measured.json")}, "text-generation-server measure"),
        ("GAUDI2", {"quant_config": str(tmp_path / "unit.json")}, "pip install neural-compressor-pt"),
    ]
    variables = {"PYTHONPATH": f"{tmp_path}{os.pathsep}{environment()['PYTHONPATH']}"}
    messages = run_on_card(refusals, folder, [case[:2] for case in cases], variables=variables)
    for message, (*_, expected) in zip(messages, cases, strict=True):
        assert expected in message
