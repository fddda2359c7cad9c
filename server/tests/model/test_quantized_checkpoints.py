"""Each checkpoint is written from known codes, and must match transformers on their dequantized values."""

import json
import sys
from functools import partial

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

from architectures import default_config
from peft_reference import adapted, save_adapter
from quantized_models import (
    FORMATS,
    fp8_blocks,
    held_bytes,
    mxfp4_model,
    quantize,
    quantize_experts,
    rewrite,
    set_quantization_config,
)
from references import Reference
from shard_threads import serve_in_shards
from small_models import (
    VOCABULARY,
    check_batch_matches_transformers,
    greedy,
    open_engine,
    open_with_adapters,
    run,
    save_model,
    small_tokenizer,
)
from sweep import compare, save_shrunk
from tgi_patches import experts
from tgi_server.config.config import Config
from tgi_server.entrypoints.cli import main
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.layers.quantization.rounding import round_to_int4
from tgi_server.model.artifacts.weights import write_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.quantized import layouts
from tgi_server.model.quantized.schemes import read_scheme
from tgi_server.platforms.cpu.linear import Int8Linear
from tgi_server.protocol.errors import StartupError
from training_runs import assert_matches_peft, losses, work, write_job

# The second setting leaves the layers to be dequantized in each step, as on CUDA and XLA.
KERNELS = {"kernels": {"execution": "graphs"}, "no kernels": {"disable_custom_kernels": True}}
with_and_without_kernels = pytest.mark.parametrize("settings", KERNELS.values(), ids=KERNELS)


@with_and_without_kernels
@pytest.mark.parametrize(("name", "family"), [*((name, "llama") for name in FORMATS), ("gptq 4", "gpt2")])
def test_a_quantized_checkpoint_equals_its_dequantized_form(tmp_path, caplog, name, family, settings):
    stored, dequantized = quantize(tmp_path, name, family)
    engine = open_engine(stored, dtype="float32", quantize="awq" if name == "awq" else None, **settings)
    check_batch_matches_transformers(engine, dequantized)
    assert engine.plan.device.quantization.keeps_codes
    assert "memory plan is too low" not in caplog.text


@with_and_without_kernels
@pytest.mark.parametrize("name", ["awq", "gptq 8", "int8", "fp8 blocks", "mxfp4"])
def test_the_weights_stay_packed_and_take_what_the_plan_says(tmp_path, name, settings):
    sizes = {"hidden_size": 256, "intermediate_size": 512}
    stored, plain = mxfp4_model(tmp_path, **sizes) if name == "mxfp4" else quantize(tmp_path, name, **sizes)
    engine = open_engine(stored, **settings)
    assert held_bytes(engine) == pytest.approx(engine.plan.memory.weights, rel=0.05)
    assert held_bytes(engine) < 0.4 * held_bytes(open_engine(plain, **settings))


@pytest.mark.parametrize("name", ["gptq 4", "awq", "fp8 blocks", "mxfp4"])
def test_quantized_experts_run_only_on_their_own_tokens(tmp_path, monkeypatch, name):
    stored, dequantized = mxfp4_model(tmp_path) if name == "mxfp4" else quantize_experts(tmp_path, name)
    engine = open_engine(stored, execution="graphs")
    monkeypatch.delattr(experts, "_run_all_experts")
    check_batch_matches_transformers(engine, dequantized)


def test_mxfp4_without_kernels_equals_transformers_dequantization(tmp_path):
    stored, dequantized = mxfp4_model(tmp_path)
    check_batch_matches_transformers(open_engine(stored, disable_custom_kernels=True), dequantized)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_experts_may_be_stored_as_stacks(tmp_path, caplog, is_transposed):
    """Qwen3-VL's own checkpoints have the transposed order."""
    if transformers.__version__.startswith("4."):
        pytest.skip("needs transformers 5")
    stock = save_shrunk(default_config("qwen3_vl_moe"), plain := tmp_path / "plain")
    shapes = {name.rpartition(".")[2]: each.shape for name, each in stock.named_parameters()}
    settings, write = {"quant_method": "fp8", "weight_block_size": [40, 40]}, partial(fp8_blocks, height=40)

    def convert(key, weight):
        if ".experts." not in key:
            return None
        is_swapped = is_transposed == (weight.shape == shapes[key.rpartition(".")[2]])
        parts, values = zip(*map(write, (weight.mT if is_swapped else weight).float()), strict=True)
        codes, scales = (torch.stack([each[name] for each in parts]) for name in parts[0])
        return {key: codes, f"{key}_scale_inv": scales}, torch.stack(values)

    settings = settings | {"modules_to_not_convert": ["self_attn"]}
    engine = open_engine(rewrite(plain, tmp_path / "stored", settings, convert), dtype="float32")
    request, stock = (
        greedy(0, 41, 6, score_prompt=True),
        type(stock).from_pretrained(plain, dtype=torch.float32),
    )
    compare(stock, request, run(engine, request)[0])
    assert "memory plan is too low" not in caplog.text


@with_and_without_kernels
@pytest.mark.parametrize("name", ["gptq 4", "awq", "fp8 blocks", "mxfp4", "experts"])
def test_ranks_may_cut_through_groups_and_blocks(tmp_path, monkeypatch, name, settings):
    special = {"mxfp4": mxfp4_model, "experts": lambda folder: quantize_experts(folder, "awq")}
    stored, dequantized = special[name](tmp_path) if name in special else quantize(tmp_path, name)
    request = greedy(0, 41, 6, score_prompt=True)
    for outputs in serve_in_shards(stored, 2, request, monkeypatch, **settings | {"execution": "eager"}):
        compare(Reference(dequantized, attn_implementation="eager").model, request, outputs)


@pytest.mark.parametrize("name", ["gptq 4", "fp8 blocks"])
def test_neighbours_and_chunks_change_no_bit(tmp_path, name):
    stored, _ = quantize(tmp_path, name)
    whole, chunked = (
        open_engine(stored, execution="graphs", dtype="float16", max_batch_prefill_tokens=n)
        for n in (128, 13)
    )
    requests = [greedy(number, length, 8) for number, length in enumerate([98, 1, 15, 41, 66])]
    alone = [[output.token for output in run(whole, request)[0]] for request in requests]
    assert [[output.token for output in outputs] for outputs in run(chunked, *requests)] == alone


@with_and_without_kernels
def test_adapters_are_served_and_trained_over_packed_weights(tmp_path, settings):
    stored, dequantized = quantize(tmp_path, "gptq 4")
    start = save_adapter(dequantized, tmp_path / "start")
    training = {"adapter_dir": ".", "fine_tuning": True, "max_training_tokens": 128}
    engine, versions = open_with_adapters(stored, lora_adapters=(f"a={start}",), **training, **settings)
    request = greedy(0, 41, 6, score_prompt=True, adapter=versions["a"])
    compare(adapted(dequantized, start).model, request, run(engine, request)[0])
    folder, task = write_job(tmp_path / "job", start, max_steps=5)
    assert_matches_peft(dequantized, folder, task, losses(work(engine, folder)))


def test_an_adapter_as_the_model_is_merged_into_dequantized_weights(tmp_path):
    stored, dequantized = quantize(tmp_path, "awq")
    adapter = save_adapter(dequantized, tmp_path / "adapter")
    config = tmp_path / "adapter" / "adapter_config.json"
    config.write_text(config.read_text().replace(dequantized, stored))
    engine, request = open_engine(adapter), greedy(0, 41, 6, score_prompt=True)
    assert not engine.plan.device.quantization.linears
    compare(adapted(dequantized, adapter).model, request, run(engine, request)[0])


@pytest.mark.parametrize("name", ["gptq 4", "fp8", "mxfp4"])
def test_an_artifact_holds_the_stored_tensors(tmp_path, name):
    stored, dequantized = mxfp4_model(tmp_path) if name == "mxfp4" else quantize(tmp_path, name)
    config = Config.from_settings(model_id=stored)
    for copy, dequantizes in (("packed", False), ("plain", True)):
        write_model(tmp_path / copy, Checkpoint(config), config, "float32", dequantizes=dequantizes)
    for copy, source in (("packed", stored), ("plain", dequantized)):
        written = load_file(tmp_path / copy / "model-00001.safetensors")
        torch.testing.assert_close(written, load_file(f"{source}/model.safetensors"), rtol=0, atol=0)
    check_batch_matches_transformers(open_engine(str(tmp_path / "packed")), dequantized)


@pytest.mark.parametrize(("name", "flag", "keeps_codes"), [("awq", "int4", True), ("awq", "int8", False)])
def test_a_flag_rounds_a_checkpoint_again_only_for_another_width(tmp_path, name, flag, keeps_codes):
    stored, dequantized = quantize(tmp_path, name)
    engine, request = open_engine(stored, quantize=flag), greedy(0, 41, 1, score_prompt=True)
    assert engine.plan.device.quantization.keeps_codes == keeps_codes
    scores = [each.logprob for each in run(engine, request)[0][0].prompt_scores]
    assert scores == pytest.approx(Reference(dequantized).logprobs(request.prompt_ids), abs=0.1)


def round_inputs_to_int8(_, arguments):
    [inputs] = arguments
    groups = torch.nn.functional.pad(inputs, (0, -inputs.shape[-1] % 32)).unflatten(-1, (-1, 32))
    scales = groups.abs().amax(-1, keepdim=True) / 127
    return ((groups / scales).round() * scales).flatten(-2)[..., : inputs.shape[-1]]


def test_int4_at_load_equals_transformers_on_the_rounded_weights_and_inputs(tmp_path):
    folder = save_model(tmp_path, hidden_size=256, intermediate_size=500, tie_word_embeddings=False)
    engine, request = (
        open_engine(folder, quantize="int4", execution="graphs"),
        greedy(0, 41, 1, score_prompt=True),
    )
    assert held_bytes(engine) == pytest.approx(engine.plan.memory.weights, rel=0.05)
    stock = Reference(folder)
    for name, weight in stock.model.named_parameters():
        if "_proj" in name:
            weight.data = round_to_int4(weight.data, 32).dequantize()
            stock.model.get_submodule(name.rpartition(".")[0]).register_forward_pre_hook(round_inputs_to_int8)
        elif "lm_head" in name:
            weight.data = Int8Linear(weight.data, None).unpack()
    scores = [each.logprob for each in run(engine, request)[0][0].prompt_scores]
    # A few inputs lie so close to a tie that the two round them apart, which this random model amplifies.
    errors = (torch.tensor(scores) - torch.tensor(stock.logprobs(request.prompt_ids))).abs()
    assert errors.median() < 0.05
    assert errors.max() < 0.3


def test_layers_that_the_settings_misdescribe_are_still_right(tmp_path, caplog):
    settings, write = FORMATS["awq"]
    plain = save_model(tmp_path / "plain", intermediate_size=96)

    def convert(key, weight):
        if key.endswith(("q_proj.weight", "v_proj.weight", "down_proj.weight")):
            parts, values = write(weight)
            return {key.removesuffix("weight") + part: each for part, each in parts.items()}, values
        return None

    stored = rewrite(
        plain, tmp_path / "stored", settings | {"modules_to_not_convert": ["down_proj"]}, convert
    )
    check_batch_matches_transformers(open_engine(stored, execution="graphs"), plain)
    assert "are not stored as the quantization settings say" in caplog.text


@pytest.mark.parametrize(
    ("settings", "left_out"),
    [
        ({"modules_to_not_convert": ["gate"]}, ["mlp.gate"]),
        ({"modules_to_not_convert": ["model.layers.*.self_attn"]}, ["self_attn.q_proj"]),
        ({"ignored_layers": ["language_model.model.layers.1.mlp.gate_proj"]}, ["mlp.gate_proj"]),
        ({"ignore": ["re:.*block_sparse_moe.gate$", "model.layers.11.self_attn.q_proj"]}, ["mlp.gate"]),
        ({"modules_in_block_to_quantize": [["self_attn.q_proj"], ["mlp.gate_proj"]]}, ["mlp.gate"]),
    ],
)
def test_the_settings_name_the_layers_in_any_of_their_spellings(settings, left_out):
    names = {f"model.layers.1.{name}" for name in ("mlp.gate", "mlp.gate_proj", "self_attn.q_proj")}
    quantized = read_scheme({"quant_method": "fp8"} | settings).quantized_layers(names)
    assert names - quantized == {f"model.layers.1.{name}" for name in left_out}


def test_the_packing_order_is_that_of_autogptq_and_autoawq():
    """The words are what those libraries write for the codes 0 to 7."""
    ones, eight = torch.ones(1, 8), torch.arange(8.0)
    gptq_parts = {
        "qweight": torch.full((1, 8), 0x76543210),
        "qzeros": torch.tensor([[0x77777777]]),
        "scales": ones,
    }
    assert torch.equal(layouts.gptq(gptq_parts, 4, -1, zeros_minus_one=True).dequantize()[0], eight - 8)
    awq_parts = {
        "qweight": torch.tensor([[0x75316420]]),
        "qzeros": torch.tensor([[0x11111111]]),
        "scales": ones,
    }
    assert torch.equal(layouts.awq(awq_parts, 1).dequantize()[:, 0], eight - 1)


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["text-generation-server", "quantize", *map(str, arguments)])
    # Configuring logging would remove pytest's handlers.
    for module in ("tgi_server.entrypoints.cli", "tgi_server.config.arguments"):
        monkeypatch.setattr(f"{module}.configure_logging", lambda *_, **__: None)
    main()


@pytest.mark.parametrize(
    ("flags", "max_error"),
    [
        ((), 0.01),
        (("--scheme", "w4a16", "--groupsize", "32"), 0.15),
        (("--scheme", "W4A16_ASYM", "--groupsize", "16"), 0.1),
        (("--scheme", "FP8_DYNAMIC"), 0.04),
    ],
)
def test_what_quantize_writes_is_read_as_compressed_tensors_reads_it(tmp_path, monkeypatch, flags, max_error):
    folder, output = save_model(tmp_path / "plain", intermediate_size=96), tmp_path / "quantized"
    run_command(monkeypatch, folder, output, *flags)
    settings = QuantizationConfig.model_validate(
        json.loads((output / "config.json").read_text())["quantization_config"]
    )
    compressor = BaseCompressor.get_value_from_registry(settings.format)
    [scheme] = settings.config_groups.values()
    stored, weights = load_file(output / "model-00001.safetensors"), load_file(f"{folder}/model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        parts = {name.rpartition(".")[2]: each for name, each in stored.items() if name.startswith(key)}
        original, weights[key] = weights[key], compressor.decompress(parts, scheme)["weight"].contiguous()
        assert 0 < (weights[key] - original).norm() / original.norm() < max_error
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    check_batch_matches_transformers(open_engine(str(output)), folder)


@pytest.mark.release
@pytest.mark.parametrize("scheme", ["W4A16", "FP8"])
def test_a_calibration_errs_less_than_rounding_or_adds_static_scales(tmp_path, monkeypatch, scheme):
    pytest.importorskip("llmcompressor")
    folder, text = (
        save_model(tmp_path / "plain", intermediate_size=96),
        "Every word of this line is typical. " * 4,
    )
    (tmp_path / "prompts.txt").write_text(f"{text}\n{text[::-1]}\n")
    request = greedy(0, 0, 1, score_prompt=True, prompt_ids=tuple(small_tokenizer(VOCABULARY).encode(text)))

    def error(name, *flags):
        run_command(monkeypatch, folder, tmp_path / name, "--scheme", *flags)
        engine = open_engine(str(tmp_path / name), max_total_tokens=200)
        scores = torch.tensor([each.logprob for each in run(engine, request)[0][0].prompt_scores])
        return (scores - torch.tensor(Reference(folder).logprobs(request.prompt_ids))).abs().mean(), engine

    flags = [scheme, "--groupsize", "32"] if scheme == "W4A16" else [scheme]
    calibrated, engine = error("calibrated", *flags, "--prompts", tmp_path / "prompts.txt")
    assert engine.plan.model.stored_format.fp8_inputs == ("static" if scheme == "FP8" else None)
    assert calibrated < (0.1 if scheme == "FP8" else error("rounded", *flags)[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--act-order"], "--act-order cannot be honoured"),
        (["--scheme", "fp8"], "text in --prompts"),
        (["--scheme", "W4A16"], "give --groupsize 8"),
    ],
)
def test_quantize_refuses_by_name_and_writes_nothing(tmp_path, monkeypatch, caplog, flags, message):
    with pytest.raises(SystemExit):
        run_command(monkeypatch, save_model(tmp_path / "plain"), tmp_path / "quantized", *flags)
    assert message in caplog.text
    assert not (tmp_path / "quantized").exists()


@pytest.mark.parametrize(
    ("settings", "flag", "message"),
    [
        ({"quant_method": "bitsandbytes"}, None, "its quant_method is 'bitsandbytes'"),
        ({"quant_method": "gptq", "bits": 3}, None, "its bits is 3"),
        ({"quant_method": "awq", "version": "gemv"}, None, "its version is 'gemv'"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, None, "its format is"),
        ({"quant_method": "awq"}, "gptq", "--quantize gptq cannot be honoured"),
    ],
)
def test_unsupported_formats_are_refused_from_the_config(tmp_path, settings, flag, message):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(StartupError, match=message):
        create_engine_config(Config.from_settings(model_id=str(tmp_path), quantize=flag))


@pytest.mark.parametrize("settings", [{"quant_method": "gptq", "bits": 8}, None])
def test_codes_that_the_config_does_not_describe_are_never_served(tmp_path, settings):
    stored, _ = quantize(tmp_path, "gptq 4" if settings else "fp8")
    set_quantization_config(stored, settings)
    with pytest.raises(StartupError, match=r"do not belong together|does not say how"):
        open_engine(stored)
