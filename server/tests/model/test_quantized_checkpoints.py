"""Each is written from known codes, and must answer as transformers does on what they stand for."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file, save_file

from references import Reference
from small_models import check_a_crowd, greedy, open_engine, run, save_model
from tgi_server.config.config import Config
from tgi_server.entrypoints.cli import main
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.quantized import layouts
from tgi_server.protocol.errors import StartupError

GROUP = 32


def words(fields, bits, order=None):
    """Along the last axis, with Python's own integers."""
    count = 32 // bits
    rows = fields.reshape(-1, count).tolist()
    packed = [
        sum(row[at] << bits * place for place, at in enumerate(order or range(count))) % 2**32 for row in rows
    ]
    return torch.from_numpy(np.array(packed, np.uint32).view(np.int32)).view(len(fields), -1)


def grouped(weight, bits, groups):
    """Unsigned codes, and by group their zeros and scales; and what they stand for."""
    outputs, count, generator = len(weight), int(groups.max()) + 1, torch.Generator().manual_seed(0)
    zeros = torch.randint(2**bits, (outputs, count), generator=generator)
    scales = ((1 + torch.rand(outputs, count, generator=generator)) * 0.3 / 2**bits).half()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits, less):
    def write(weight):
        groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(1)) // GROUP
        codes, zeros, scales, meant = grouped(weight, bits, groups)
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T - less, bits), "scales": scales.T}
        return parts | {"g_idx": groups.int()}, meant

    settings = {
        "bits": bits,
        "group_size": GROUP,
        "desc_act": True,
        "checkpoint_format": "gptq" if less else "gptq_v2",
    }
    return {"quant_method": "gptq", **settings}, write


def awq(weight):
    codes, zeros, scales, meant = grouped(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": words(codes.T, 4, order),
        "qzeros": words(zeros.T, 4, order),
        "scales": scales.T,
    }, meant


def fp8_tensor(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def fp8_blocks(weight):
    """Of 48 by 40, so that the last ones are not full."""
    scales = 0.002 + 0.002 * torch.rand(
        -(-len(weight) // 48), -(-weight.shape[1] // 40), generator=torch.Generator().manual_seed(0)
    )
    spread = torch.kron(scales, torch.ones(48, 40))[: len(weight), : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * spread


FORMATS = {
    "gptq 4": gptq(4, 1),
    "gptq 8": gptq(8, 1),
    "gptq v2": gptq(2, 0),
    "awq": (
        {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM", "zero_point": True},
        awq,
    ),
    "fp8": ({"quant_method": "fp8", "activation_scheme": "static"}, fp8_tensor),
    "fp8 blocks": ({"quant_method": "fp8", "weight_block_size": [48, 40]}, fp8_blocks),
}


def describe(folder, settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


def quantize(folder, name, family="llama"):
    """The quantized folder, and its dequantized twin."""
    (settings, write), meant_folder = (
        FORMATS[name],
        save_model(folder / "meant", family, intermediate_size=96),
    )
    shutil.copytree(meant_folder, stored_folder := folder / "stored")
    meant, stored, turn = (
        load_file(f"{meant_folder}/model.safetensors"),
        {},
        torch.t if family == "gpt2" else torch.clone,
    )
    for key, weight in meant.items():
        parts = {key.rpartition(".")[2]: weight}
        if weight.dim() == 2 and (".layers." in key or ".h." in key):
            parts, values = write(turn(weight))
            meant[key] = turn(values).contiguous()
        stored |= {f"{key.rpartition('.')[0]}.{part}": each.contiguous() for part, each in parts.items()}
    for tensors, place in (meant, meant_folder), (stored, stored_folder):
        save_file(tensors, f"{place}/model.safetensors", {"format": "pt"})
    describe(stored_folder, settings)
    return str(stored_folder), meant_folder


@pytest.mark.parametrize(("name", "family"), [*((name, "llama") for name in FORMATS), ("gptq 4", "gpt2")])
def test_it_equals_its_dequantized_form(tmp_path, name, family):
    stored, meant = quantize(tmp_path, name, family)
    check_a_crowd(open_engine(stored, dtype="float32", quantize="awq" if name == "awq" else None), meant)


def test_the_words_that_the_formats_own_code_writes_for_the_codes_0_to_7():
    ones, eight = torch.ones(1, 8), torch.arange(8.0)
    gptq_parts = {
        "qweight": torch.full((1, 8), 0x76543210),
        "qzeros": torch.tensor([[0x77777777]]),
        "scales": ones,
    }
    assert torch.equal(layouts.gptq(gptq_parts, 4, -1, zeros_less_one=True)[0], eight - 8)
    awq_parts = {
        "qweight": torch.tensor([[0x75316420]]),
        "qzeros": torch.tensor([[0x11111111]]),
        "scales": ones,
    }
    assert torch.equal(layouts.awq(awq_parts, 1)[:, 0], eight - 1)


def run_command(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", ["text-generation-server", "quantize", *map(str, arguments)])
    for module in (
        "tgi_server.entrypoints.cli",
        "tgi_server.config.arguments",
    ):  # it would take pytest's handlers away
        monkeypatch.setattr(f"{module}.configure_logging", lambda *_, **__: None)
    main()


@pytest.mark.parametrize(
    ("flags", "most_error"),
    [
        ((), 0.01),
        (("--scheme", "w4a16", "--groupsize", "32"), 0.15),
        (("--scheme", "W4A16_ASYM", "--groupsize", "16"), 0.1),
        (("--scheme", "FP8_DYNAMIC"), 0.04),
    ],
)
def test_what_quantize_writes_is_read_as_compressed_tensors_reads_it(
    tmp_path, monkeypatch, flags, most_error
):
    folder, output = save_model(tmp_path / "plain", intermediate_size=96), tmp_path / "quantized"
    run_command(monkeypatch, folder, output, *flags)
    settings = QuantizationConfig.model_validate(
        json.loads((output / "config.json").read_text())["quantization_config"]
    )
    compressor, [scheme] = (
        BaseCompressor.get_value_from_registry(settings.format),
        settings.config_groups.values(),
    )
    stored, weights = load_file(output / "model-00001.safetensors"), load_file(f"{folder}/model.safetensors")
    for key in [key for key in weights if key.endswith("_proj.weight")]:
        parts = {name.rpartition(".")[2]: each for name, each in stored.items() if name.startswith(key)}
        original, weights[key] = weights[key], compressor.decompress(parts, scheme)["weight"].contiguous()
        assert 0 < (weights[key] - original).norm() / original.norm() < most_error
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    check_a_crowd(open_engine(str(output)), folder)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--act-order"], "--act-order cannot be honoured"), (["--scheme", "W4A16"], "give --groupsize 8")],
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
def test_other_forms_are_refused_from_the_config(tmp_path, settings, flag, message):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": settings})
    )
    with pytest.raises(StartupError, match=message):
        create_engine_config(Config.from_settings(model_id=str(tmp_path), quantize=flag))


@pytest.mark.parametrize("settings", [{"quant_method": "gptq", "bits": 8}, None])
def test_codes_that_the_config_does_not_describe_are_never_served(tmp_path, settings):
    stored, _ = quantize(tmp_path, "gptq 4" if settings else "fp8")
    describe(stored, settings)
    with pytest.raises(StartupError, match=r"do not belong together|does not say how"):
        open_engine(stored)


@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.06), ("fp8_e4m3fn", 0.5), ("fp8_e5m2", 0.7)])
def test_an_8_bit_cache_is_as_small_as_planned_and_stays_close(tmp_path, kind, tolerance):
    engine, request = (
        open_engine(folder := save_model(tmp_path), kv_cache_dtype=kind),
        greedy(0, 70, 20, score_prompt=True),
    )
    [outputs], limits = run(engine, request), engine.plan.limits
    stored = sum(each.nbytes for cache in engine._runner.state.caches for each in cache)
    assert stored * limits.pool_blocks == engine.plan.memory.kv_cache * (limits.pool_blocks + 1)
    assert engine.plan.memory.kv_cache < 0.27 * open_engine(folder).plan.memory.kv_cache
    scores = [*outputs[0].prompt_scores, *(output.token for output in outputs)]
    wanted = Reference(folder).logprobs([request.prompt_ids[0], *(score.id for score in scores)])
    assert (
        1e-3 < max(abs(score.logprob - each) for score, each in zip(scores, wanted, strict=True)) < tolerance
    )
