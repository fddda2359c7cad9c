"""The CUDA path on a real GPU, on seeded checkpoints, against transformers and PEFT on the CPU."""

import pytest
import torch

import families
from peft_reference import adapted, error_of_change, save_adapter, train
from references import Reference
from small_models import (
    check_batch_matches_transformers,
    greedy,
    open_with_adapters,
    run,
    save_family,
    save_model,
    token_ids,
)
from tgi_server.protocol.messages import Sampling
from training_runs import batches_of, losses, work, write_job

pytestmark = [pytest.mark.release, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

ON_GPU = {"device": "cuda", "dtype": "float32", "execution": None, "block_size": 16, "max_batch_size": 8}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def open_warm(folder, **settings):
    engine, versions = open_with_adapters(folder, **ON_GPU | {"warmup": "full"} | settings)
    while not engine.warmup.done:
        engine.warmup.warm_next()
    return engine, versions


def assert_logprobs(stock, request, outputs, tolerance):
    wanted = stock.logprobs([*request.prompt_ids, *token_ids(outputs)])[len(request.prompt_ids) - 1 :]
    assert [output.token.logprob for output in outputs] == pytest.approx(wanted, abs=tolerance)


@pytest.mark.parametrize("family", families.FAMILIES, ids=lambda family: family.name)
def test_each_family_equals_transformers_and_compiles_nothing_while_serving(tmp_path, family):
    folder = save_family(tmp_path, family)
    engine, _ = open_warm(folder, max_batch_total_tokens=208)
    check_batch_matches_transformers(engine, folder)
    assert engine.status().serving_compilations == 0


@pytest.mark.parametrize(
    "settings",
    [{"execution": "eager"}, {"execution": "compile"}, {"speculate": 2}, {"warmup": "off"}],
    ids=str,
)
def test_each_mode_equals_transformers(llama, settings):
    engine, _ = open_warm(llama, **settings)
    check_batch_matches_transformers(engine, llama)
    assert engine.status().serving_compilations == 0 or settings == {"warmup": "off"}


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ({"dtype": "float16"}, 0.03),
        ({"dtype": "bfloat16"}, 0.2),
        ({"dtype": "float16", "kv_cache_dtype": "int8"}, 0.2),
        ({"dtype": "float16", "kv_cache_dtype": "fp8_e4m3fn"}, 0.5),
    ],
    ids=str,
)
def test_lower_precisions_stay_close_to_float32(llama, settings, tolerance):
    requests = [greedy(number, length) for number, length in enumerate([3, 41, 90])]
    for request, outputs in zip(requests, run(open_warm(llama, **settings)[0], *requests), strict=True):
        assert_logprobs(Reference(llama), request, outputs, tolerance)


def test_a_seed_draws_the_same_tokens_as_on_the_cpu(llama):
    samplings = [
        Sampling(temperature=0.8, top_k=20, seed=1),
        Sampling(temperature=1.0, top_p=0.9, frequency_penalty=2.0, seed=2),
        Sampling(temperature=1.2, typical_p=0.8, repetition_penalty=1.3, seed=3),
    ]
    requests = [greedy(n, 9 + 20 * n, sampling=each, top_n_tokens=3) for n, each in enumerate(samplings)]
    on_cpu = run(open_warm(llama, device="cpu", execution="eager")[0], *requests)
    engine, _ = open_warm(llama)
    assert list(map(token_ids, run(engine, *requests))) == list(map(token_ids, on_cpu))
    assert engine.status().serving_compilations == 0


@pytest.mark.parametrize("execution", ["graphs", "compile"])
def test_adapters_that_share_one_slot_equal_peft(llama, tmp_path, execution):
    folders = {name: save_adapter(llama, tmp_path / name, seed, size=0.1) for seed, name in enumerate("ab")}
    listed = tuple(f"{name}={folder}" for name, folder in folders.items())
    engine, versions = open_warm(llama, lora_adapters=listed, max_loras=1, execution=execution)
    stocks = {versions[name]: adapted(llama, folder) for name, folder in folders.items()}
    stocks[""] = Reference(llama)
    requests = [greedy(n, 37 - n, adapter=version, cache_salt=version) for n, version in enumerate(stocks)]
    for request, outputs in zip(requests, run(engine, *requests), strict=True):
        assert_logprobs(stocks[request.adapter], request, outputs, 1e-3)
    assert engine.status().serving_compilations == 0


def test_twenty_training_steps_equal_peft(llama, tmp_path):
    folder, task = write_job(tmp_path / "job", save_adapter(llama, tmp_path / "start"))
    engine, _ = open_warm(llama, adapter_dir=".", fine_tuning=True, max_training_tokens=128)
    own_losses = losses(work(engine, folder))
    wanted, before, after = train(llama, folder.start, batches_of(task))
    assert own_losses == pytest.approx(wanted, abs=1e-4)
    assert error_of_change(llama, folder.result, before, after) < 0.01
