"""Tests of QUANT_CONFIG with the real Intel Neural Compressor (INC), on the Gaudi test double."""

import enum
import json
import os
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

from fp8_reference import dequantized_model, errors, rounded
from gaudi import environment, run_on_card
from small_models import open_engine, save_model
from test_gaudi_fp8 import mode_variables, serve
from tgi_server.protocol.errors import StartupError

pytestmark = [
    pytest.mark.release,
    pytest.mark.skipif(sys.version_info < (3, 11), reason="this release of INC needs Python 3.11"),
]

# These are installed without dependencies, so that torch is not replaced.
PACKAGES = ("neural-compressor-pt==3.10", "prettytable", "wcwidth", "py-cpuinfo")
PROMPTS = ("Monday, Tuesday,", "The quick brown fox jumps over the lazy dog.", "1 2 3 4 5 6 7 8 9 10 11 12")


@pytest.fixture(scope="module")
def with_inc(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inc")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder, *PACKAGES], check=True
    )
    path = f"{folder}{os.pathsep}{environment()['PYTHONPATH']}"
    # CALC_SCALE_WITH_CGUID=false makes INC compute scales with torch's operators instead of a Gaudi one.
    return {"PYTHONPATH": path, "CALC_SCALE_WITH_CGUID": "false"}


def extend_the_double():
    """Adds the parts of the bridge that INC uses and the server does not."""
    from habana_frameworks import CARD
    from habana_frameworks.torch import _placement, hpu, utils

    kinds = enum.Enum("synDeviceType", ["synDeviceGaudi2", "synDeviceGaudi3"])
    utils.experimental = sys.modules[f"{utils.__name__}.experimental"] = types.ModuleType("experimental")
    vars(utils.experimental).update(
        synDeviceType=kinds,
        _get_device_type=lambda: kinds[f"synDevice{CARD['name'].title()}"],
        _set_is_dynamic_quantization=lambda _: None,
    )
    hpu.current_device = lambda: 0
    with torch.device("meta"):  # caches torch's original constructors before they are wrapped
        torch.empty(0)
    torch.tensor, torch.ones = _placement._on_cpu(torch.tensor), _placement._on_cpu(torch.ones)


def run_measure(*arguments):
    from tgi_server.entrypoints.cli import main

    extend_the_double()
    sys.argv = ["text-generation-server", "measure", *arguments]
    main()


def serve_with_inc(folder, settings, other_model, wrong_config):
    from habana_frameworks.torch._runtime import calls

    extend_the_double()
    observed = serve(folder, settings)[1]
    observed["calls"] = [calls["fp8_gemm_v2"] > 0, calls["hpu_initialize", True]]
    with pytest.raises(StartupError) as other_weights:
        open_engine(other_model, **settings)
    os.remove(f"{other_model}/model.safetensors")
    with pytest.raises(StartupError) as wrong_method:
        open_engine(other_model, **settings | {"quant_config": wrong_config})
    return observed | {"other weights": str(other_weights.value), "wrong method": str(wrong_method.value)}


def linears(model):
    return {name: each for name, each in model.named_modules() if isinstance(each, (torch.nn.Linear, Conv1D))}


def true_input_peaks(folder):
    model, peaks = dequantized_model(folder, None), {}
    for name, module in linears(model).items():
        module.register_forward_pre_hook(
            lambda _, args, name=name: peaks.update(
                {name: max(peaks.get(name, 0), args[0].abs().max().item())}
            )
        )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for prompt in PROMPTS:
        model(torch.tensor([tokenizer.encode(prompt)]), use_cache=False)
    return peaks


def statically_rounded(folder, peaks, largest, blocklist):
    """Emulates maxabs_pow2, whose power-of-two scales fit inputs to 1/4 of the range and weights to 1/2."""

    def round_to(tensor, peak, fraction):
        scale = 2 ** np.ceil(np.log2(peak / (largest * fraction)))
        return rounded(tensor / scale, largest) * scale

    model = dequantized_model(folder, None)
    for name, module in linears(model).items():
        if not any(part in name for part in blocklist):
            weight = round_to(module.weight, module.weight.abs().max().item(), 0.5)
            module.weight = torch.nn.Parameter(weight, requires_grad=False)
            module.register_forward_pre_hook(lambda _, args, name=name: round_to(args[0], peaks[name], 0.25))
    return model


@pytest.mark.parametrize(
    ("card", "largest", "execution", "family", "blocklist"),
    [
        ("GAUDI2", 240, "graphs", "llama", []),
        ("GAUDI3", 448, "compile", "llama", ["lm_head", "k_proj"]),
        ("GAUDI2", 240, "eager", "gpt2", ["lm_head"]),
    ],
)
def test_measuring_and_then_serving(tmp_path, with_inc, card, largest, execution, family, blocklist):
    folder = save_model(tmp_path / "model", family, vocab_size=50257)
    other_model = save_model(tmp_path / "other", family, vocab_size=50257)
    weights = load_file(f"{folder}/model.safetensors")
    save_file({name: 2 * each for name, each in weights.items()}, f"{other_model}/model.safetensors")
    output = tmp_path / "hqt_output"
    fields = {"dump_stats_path": f"{output}/measure", "blocklist": {"names": blocklist}}
    files = {
        "measure": {"mode": "MEASURE"},
        "quantize": {"mode": "QUANTIZE", "scale_method": "maxabs_pow2"},
        "wrong": {"scale_method": "maxabs_best"},
    }
    for name, overrides in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(fields | overrides), "utf-8-sig")
    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    output.mkdir()
    (output / "measure_hooks_maxabs.npz").write_text("earlier")

    flags = ("--model-id", folder, "--dtype", "float32", "--prompts", str(tmp_path / "prompts.txt"))
    variables = with_inc | {"QUANT_CONFIG": str(tmp_path / "measure.json"), "ENABLE_HPU_GRAPH": "true"}
    run_on_card(run_measure, *flags, variables=variables, name=card)
    nodes = json.loads((output / "measure_hooks_maxabs.json").read_text())["Nodes"]
    peaks = {name: node["inputs"][0][0][0] for name, node in nodes.items()}
    expected = true_input_peaks(folder)
    # The peaks equal those of the unpadded prompts, so padding did not affect them.
    assert peaks == pytest.approx(
        {name: peak for name, peak in expected.items() if not any(part in name for part in blocklist)},
        rel=1e-4,
    )
    assert [path.read_text() for path in output.glob("*.bak")] == ["earlier"]

    written = sorted(output.iterdir())
    settings = {"quant_config": str(tmp_path / "quantize.json"), "execution": execution}
    variables = (
        with_inc | mode_variables(execution) | {"RUNTIME_SCALE_PATCHING": f"{execution == 'compile':d}"}
    )
    wrong = str(tmp_path / "wrong.json")
    observed = run_on_card(
        serve_with_inc, folder, settings, other_model, wrong, variables=variables, name=card
    )
    assert errors(statically_rounded(folder, peaks, largest, blocklist), observed["answers"]).median() < 1e-4
    assert errors(dequantized_model(folder, None), observed["answers"]).median() > 3e-3
    assert observed["stalls"] == [0, 0]
    assert observed["calls"] == [True, 1]
    assert "measured on other weights" in observed["other weights"]
    assert "Invalid 'scale_method'" in observed["wrong method"]
    assert sorted(output.iterdir()) == written
