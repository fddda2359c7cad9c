"""On JAX's CPU backend. torchax changes torch for its whole process, so each case has one of its own."""

import importlib.util
import multiprocessing
import shutil
import subprocess
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

from families import BY_NAME
from peft_reference import adapted, save_adapter
from quantized_models import mxfp4_model, quantize
from references import SMOLLM, Reference, reference
from small_models import check_batch_matches_transformers, greedy, open_engine, run, save_family, token_ids
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import create_engine
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import Sampling

BUCKETS = {
    "minimal_buckets": True,
    "decode_buckets": ("2",),
    "prefill_buckets": ("16x0",),
    "max_batch_size": 4,
}
LIMITS = {"max_total_tokens": 128, "max_batch_prefill_tokens": 40, "max_batch_total_tokens": 256}
DRAWN = Sampling(
    temperature=0.8,
    top_k=40,
    top_p=0.9,
    typical_p=0.9,
    repetition_penalty=1.2,
    seed=3,
    watermark=True,
    bias_ids=(7,),
    biases=(2.0,),
)


def with_plain_errors(function, *arguments):
    """To unpickle one of torchax's would import it."""
    try:
        return function(*arguments)
    except Exception:
        raise AssertionError(traceback.format_exc()) from None


def in_own_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(with_plain_errors, function, *arguments).result(timeout=900)


def open_warm(model_id, cache, **settings):
    engine_config = create_engine_config(
        Config.from_settings(
            model_id=model_id, device="xla", compile_cache=cache, **BUCKETS, **LIMITS, **settings
        )
    )
    engine = create_engine(engine_config)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    return engine, engine_config.device


def serve_small(folder, cache):
    engine, device = open_warm(folder, cache)

    def addresses():
        stored = (
            each for cache in engine.executor.worker.runner.state.caches.values() for each in cache.tensors()
        )
        return [device.arrays.by_id[id(each)].unsafe_buffer_pointer() for each in stored]

    before = addresses()
    check_batch_matches_transformers(engine, folder)
    [drawn] = run(engine, greedy(0, 20, sampling=DRAWN, top_n_tokens=3))
    status = engine.status()
    return token_ids(drawn), addresses() == before, status.warmup_compilations, status.serving_compilations


def serve_real(prompt_ids, cache):
    engine, _ = open_warm(SMOLLM, cache)
    [outputs] = run(engine, greedy(0, 0, 16, prompt_ids=prompt_ids))
    return token_ids(outputs), engine.status().serving_compilations


@pytest.mark.release
@pytest.mark.parametrize("name", ["Llama 3", "GPT-2", "Gemma 2", "Mixtral"])
def test_the_same_tokens_with_no_compilation_after_warmup_and_the_cache_in_place(tmp_path, name):
    folder, cache = save_family(tmp_path / "model", BY_NAME[name]), str(tmp_path / "cache")
    drawn, stays_in_place, warming, serving = in_own_process(serve_small, folder, cache)
    assert drawn == token_ids(run(open_engine(folder), greedy(0, 20, sampling=DRAWN))[0])
    assert (stays_in_place, serving) == (True, 0)
    assert warming > 4
    if name == "Llama 3":
        moved = shutil.move(cache, str(tmp_path / "moved"))  # as in an artifact
        assert in_own_process(serve_small, folder, moved) == (drawn, True, 0, 0)


def serve_quantized(folder, dequantized, cache):
    engine, _ = open_warm(folder, cache)
    check_batch_matches_transformers(engine, dequantized)
    return engine.plan.device.quantization.keeps_codes, engine.status().serving_compilations


@pytest.mark.release
@pytest.mark.parametrize("name", ["gptq 4", "fp8 blocks", "mxfp4"])
def test_a_quantized_checkpoint_stays_packed(tmp_path, name):
    folders = mxfp4_model(tmp_path) if name == "mxfp4" else quantize(tmp_path, name)
    assert in_own_process(serve_quantized, *folders, str(tmp_path / "cache")) == (True, 0)


def serve_with_an_int8_cache(folder, cache):
    [outputs] = run(open_warm(folder, cache, kv_cache_dtype="int8")[0], greedy(0, 30, 8))
    return [output.token.logprob for output in outputs]


@pytest.mark.release
def test_an_int8_cache_rounds_as_on_the_cpu(tmp_path):
    folder = save_family(tmp_path / "model", BY_NAME["Llama 3"])
    [outputs] = run(open_engine(folder, kv_cache_dtype="int8"), greedy(0, 30, 8))
    found = in_own_process(serve_with_an_int8_cache, folder, str(tmp_path / "cache"))
    assert found == pytest.approx([output.token.logprob for output in outputs], abs=0.02)


def serve_adapters(folder, adapters, cache):
    listed = tuple(f"{name}={path}" for name, path in adapters.items())
    engine, _ = open_warm(folder, cache, lora_adapters=listed, max_loras=2)
    versions = [*engine.info.adapters.values(), ""]
    requests = [greedy(n, 30 - n, 8, adapter=each, cache_salt=each) for n, each in enumerate(versions)]
    return requests, run(engine, *requests), engine.status().serving_compilations


@pytest.mark.release
def test_three_adapters_in_two_slots_equal_peft_and_compile_nothing_while_serving(tmp_path):
    folder = save_family(tmp_path / "model", BY_NAME["Llama 3"])
    options = [{}, {"r": 3, "target_modules": ["down_proj", "lm_head"]}, {"target_modules": ["q_proj"]}]
    adapters = {
        f"a{n}": save_adapter(folder, tmp_path / f"a{n}", n, 0.1, **each) for n, each in enumerate(options)
    }
    requests, answers, serving = in_own_process(serve_adapters, folder, adapters, str(tmp_path / "cache"))
    stocks = [*(adapted(folder, path) for path in adapters.values()), Reference(folder)]
    for stock, request, outputs in zip(stocks, requests, answers, strict=True):
        wanted = stock.logprobs([*request.prompt_ids, *token_ids(outputs)])[-len(outputs) :]
        assert [output.token.logprob for output in outputs] == pytest.approx(wanted, abs=1e-3)
    assert serving == 0


@pytest.mark.release
def test_on_real_weights(tmp_path):
    prompt = tuple(reference(SMOLLM).prompt_ids(50))
    assert in_own_process(serve_real, prompt, str(tmp_path)) == (
        reference(SMOLLM).greedy(prompt, 16, eos_token_id=None),
        0,
    )


@pytest.mark.release
def test_the_patch_that_loads_torchax_is_still_needed():
    assert (
        "Dimname"
        in subprocess.run([sys.executable, "-c", "import torchax"], capture_output=True, text=True).stderr
    )


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(StartupError, match=r'pip install "\.\[xla\]"'):
        create_engine_config(Config.from_settings(model_id="any", device="xla"))
