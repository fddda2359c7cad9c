"""Each checkpoint is written from known codes, and must match transformers on their dequantized values."""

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
from small_models import check_batch_matches_transformers, greedy, open_engine, run, save_model
from tgi_server.config.config import Config
from tgi_server.entrypoints.cli import main
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.quantized import layouts
from tgi_server.protocol.errors import StartupError

GROUP = 32


def pack_words(fields, bits, order=None):
    """Packs the last axis into 32-bit words, with Python integers so as to share no code with the reader."""
    count = 32 // bits
    rows = fields.reshape(-1, count).tolist()
    packed = [
        sum(row[at] << bits * position for position, at in enumerate(order or range(count))) % 2**32
        for row in rows
    ]
    return torch.from_numpy(np.array(packed, np.uint32).view(np.int32)).view(len(fields), -1)


def quantize_groups(weight, bits, groups):
    """Returns unsigned codes, each group's zero point and scale, and the dequantized weight."""
    outputs, count, generator = len(weight), int(groups.max()) + 1, torch.Generator().manual_seed(0)
    zeros = torch.randint(2**bits, (outputs, count), generator=generator)
    scales = ((1 + torch.rand(outputs, count, generator=generator)) * 0.3 / 2**bits).half()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1).long()
    return codes, zeros, scales, (codes - zeros[:, groups]) * scales[:, groups].float()


def gptq(bits, zero_offset):
    def write(weight):
        groups = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(1)) // GROUP
        codes, zeros, scales, dequantized = quantize_groups(weight, bits, groups)
        parts = {
            "qweight": pack_words(codes, bits).T,
            "qzeros": pack_words(zeros.T - zero_offset, bits),
            "scales": scales.T,
        }
        return parts | {"g_idx": groups.int()}, dequantized

    settings = {
        "bits": bits,
        "group_size": GROUP,
        "desc_act": True,
        "checkpoint_format": "gptq" if zero_offset else "gptq_v2",
    }
    return {"quant_method": "gptq", **settings}, write


def awq(weight):
    codes, zeros, scales, dequantized = quantize_groups(weight, 4, torch.arange(weight.shape[1]) // GROUP)
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    return {
        "qweight": pack_words(codes.T, 4, order),
        "qzeros": pack_words(zeros.T, 4, order),
        "scales": scales.T,
    }, dequantized


def fp8_tensor(weight):
    codes = (weight / (scale := weight.abs().max() / 448)).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(0.1)}, codes.float() * scale


def fp8_blocks(weight):
    """Uses blocks of 48 by 40, so that the last ones are partial."""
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


def set_quantization_config(folder, settings):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": settings}))


def quantize(folder, name, family="llama"):
    """Returns the folder of a quantized model, and that of the same model dequantized."""
    settings, write = FORMATS[name]
    dequantized_folder = save_model(folder / "dequantized", family, intermediate_size=96)
    shutil.copytree(dequantized_folder, stored_folder := folder / "stored")
    dequantized, stored = load_file(f"{dequantized_folder}/model.safetensors"), {}
    orient = torch.t if family == "gpt2" else torch.clone
    for key, weight in dequantized.items():
        parts = {key.rpartition(".")[2]: weight}
        if weight.dim() == 2 and (".layers." in key or ".h." in key):
            parts, values = write(orient(weight))
            dequantized[key] = orient(values).contiguous()
        stored |= {f"{key.rpartition('.')[0]}.{part}": each.contiguous() for part, each in parts.items()}
    for tensors, target in (dequantized, dequantized_folder), (stored, stored_folder):
        save_file(tensors, f"{target}/model.safetensors", {"format": "pt"})
    set_quantization_config(stored_folder, settings)
    return str(stored_folder), dequantized_folder


@pytest.mark.parametrize(("name", "family"), [*((name, "llama") for name in FORMATS), ("gptq 4", "gpt2")])
def test_a_quantized_checkpoint_equals_its_dequantized_form(tmp_path, name, family):
    stored, dequantized = quantize(tmp_path, name, family)
    check_batch_matches_transformers(
        open_engine(stored, dtype="float32", quantize="awq" if name == "awq" else None), dequantized
    )


def test_the_packing_order_is_that_of_autogptq_and_autoawq():
    """The words are what those libraries write for the codes 0 to 7."""
    ones, eight = torch.ones(1, 8), torch.arange(8.0)
    gptq_parts = {
        "qweight": torch.full((1, 8), 0x76543210),
        "qzeros": torch.tensor([[0x77777777]]),
        "scales": ones,
    }
    assert torch.equal(layouts.gptq(gptq_parts, 4, -1, zeros_minus_one=True)[0], eight - 8)
    awq_parts = {
        "qweight": torch.tensor([[0x75316420]]),
        "qzeros": torch.tensor([[0x11111111]]),
        "scales": ones,
    }
    assert torch.equal(layouts.awq(awq_parts, 1)[:, 0], eight - 1)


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


@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.06), ("fp8_e4m3fn", 0.5), ("fp8_e5m2", 0.7)])
def test_an_8_bit_kv_cache_has_the_planned_size_and_stays_close(tmp_path, kind, tolerance):
    engine = open_engine(folder := save_model(tmp_path), kv_cache_dtype=kind)
    request = greedy(0, 70, 20, score_prompt=True)
    [outputs], limits = run(engine, request), engine.plan.limits
    stored = sum(
        each.nbytes for cache in engine.executor.worker.runner.state.caches.values() for each in cache
    )
    assert stored * limits.num_kv_blocks == engine.plan.memory.kv_cache * (
        limits.num_kv_blocks + 1 + limits.compaction_blocks
    )
    assert engine.plan.memory.kv_cache < 0.27 * open_engine(folder).plan.memory.kv_cache
    scores = [*outputs[0].prompt_scores, *(output.token for output in outputs)]
    expected = Reference(folder).logprobs([request.prompt_ids[0], *(score.id for score in scores)])
    max_error = max(abs(score.logprob - each) for score, each in zip(scores, expected, strict=True))
    assert 1e-3 < max_error < tolerance
