"""The wrapped model matches transformers, confines a NaN to its request, and refuses damaged files."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from references import Reference
from small_models import (
    VOCABULARY,
    check_batch_matches_transformers,
    greedy,
    open_engine,
    random_prompt,
    run,
    save_model,
    token_ids,
)
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.linear import PackedLinear
from tgi_server.model.loading import load_model
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import Request, Sampling

pytestmark = pytest.mark.parity

VARIANTS = {
    "tied, with biases, in shards": {
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "shard_size": "100KB",
    },
    "heads too small for the kernel": {"head_dim": 8},
}
both_attentions = pytest.mark.parametrize("flat", [False, True], ids=["in place", "flat"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    "settings", [{"execution": None}, {"disable_custom_kernels": True}], ids=["best", "flat"]
)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_batch_equals_transformers_with_two_steps_in_flight(tmp_path, name, settings, caplog):
    folder = save_model(tmp_path, **VARIANTS[name])
    engine = open_engine(folder, 2, **settings, max_batch_total_tokens=208)
    check_batch_matches_transformers(engine, folder)
    assert engine.status().preemptions > 0
    assert "cannot be recorded" not in caplog.text


@both_attentions
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_dtypes_stay_close_to_float32(llama, dtype, flat):
    request = greedy(0, 90, 0, score_prompt=True)
    [[output]] = run(open_engine(llama, dtype=dtype, disable_custom_kernels=flat), request)
    expected = Reference(llama).logprobs(request.prompt_ids)
    tolerance = 0.15 if dtype == "bfloat16" else 0.02
    assert [score.logprob for score in output.prompt_scores] == pytest.approx(expected, abs=tolerance)
    assert output.token is None
    assert output.finish_reason == "length"


def test_a_resumed_request_continues_with_the_same_tokens(llama):
    sampling = Sampling(temperature=1.2, seed=5, repetition_penalty=1.3, frequency_penalty=1.0)
    engine = open_engine(llama)
    whole = token_ids(run(engine, greedy(0, 20, 40, sampling=sampling))[0])
    [rest] = run(engine, greedy(0, 20, 40, sampling=sampling, generated_ids=tuple(whole[:17])))
    assert token_ids(rest) == whole[17:]


def test_the_repetition_penalty_is_that_of_transformers(llama):
    request = greedy(0, 30, 60, sampling=Sampling(repetition_penalty=1.7))
    expected = Reference(llama).greedy(request.prompt_ids, 60, repetition_penalty=1.7, eos_token_id=None)
    assert token_ids(run(open_engine(llama), request)[0]) == expected


@both_attentions
@pytest.mark.parametrize("length", [1, 37], ids=["in decode", "in prefill"])
def test_a_nan_fails_only_its_own_request_and_corrupts_no_block(tmp_path, flat, length):
    folder, nan_token = save_model(tmp_path), VOCABULARY - 1
    weights = load_file(tmp_path / "model.safetensors")
    weights["model.embed_tokens.weight"][nan_token] = torch.nan
    weights["lm_head.weight"][nan_token] = 0
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    healthy = [greedy(number, 2 + 9 * number, 12) for number in range(1, 4)]
    alone = [token_ids(run(open_engine(folder), request)[0]) for request in healthy]

    engine = open_engine(folder, disable_custom_kernels=flat, max_batch_total_tokens=160)
    bad = Request(id=0, prompt_ids=(*random_prompt(length - 1, 0), nan_token), max_new_tokens=5)
    first, [failure], *others = run(engine, healthy[0], bad, *healthy[1:])
    assert "NaN" in failure.error
    assert [token_ids(outputs) for outputs in (first, *others)] == alone
    assert [token_ids(outputs) for outputs in run(engine, *healthy)] == alone


@both_attentions
def test_a_joined_linear_layer_lists_its_parts_and_passes_gradients(llama, flat):
    layer = load_model(
        create_engine_config(Config.from_settings(model_id=llama, disable_custom_kernels=flat))
    ).layers[0]
    joined = next(module for module in layer.self_attn.modules() if isinstance(module, PackedLinear))
    prefix = "model.layers.0.self_attn"
    assert joined.parts == (
        (f"{prefix}.q_proj", 0, 64),
        (f"{prefix}.k_proj", 64, 32),
        (f"{prefix}.v_proj", 96, 32),
    )
    gradients = []
    for mlp in (layer.mlp, Reference(llama).model.model.layers[0].mlp):
        inputs = torch.linspace(-1, 1, 3 * 64).view(3, 64).requires_grad_()
        gradients.append(torch.autograd.grad(mlp(inputs).square().sum(), inputs)[0])
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def edit_config(folder, **values):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(folder / "model.safetensors"), "model.safetensors is damaged"),
        (lambda folder: truncate(folder / "config.json"), "Cannot read the config.json"),
        (
            lambda folder: truncate(folder / "generation_config.json"),
            "generation_config.json is not valid JSON",
        ),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no model.safetensors"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "The weights lack model.layers.2"),
        (lambda folder: edit_config(folder, vocab_size=300.5), "float"),
        (lambda folder: edit_config(folder, intermediate_size=96), "do not belong together"),
        (
            lambda folder: edit_config(folder, quantization_config={"quant_method": "bitsandbytes"}),
            "is quantized",
        ),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(tmp_path, damage, message):
    save_model(tmp_path)
    damage(tmp_path)
    with pytest.raises(StartupError, match=message):
        open_engine(str(tmp_path))
