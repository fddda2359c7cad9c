"""Quantized checkpoints and the FP8 cache's products, on the Gaudi test double."""

from pathlib import Path

import pytest
import torch

from fp8_reference import dequantized_model, errors, rounded
from gaudi import run_on_card
from peft_reference import save_adapter
from quantized_models import held_bytes, mxfp4_model, quantize, quantize_experts
from references import Reference
from small_models import open_with_adapters, save_model
from test_gaudi_fp8 import mode_variables, serve
from test_static_steps import trace_every_bucket
from tgi_server.protocol.training import JobFolder
from tgi_server.worker.block_copier import block_transfers
from training_runs import assert_matches_peft, losses, work, write_job

FUSED = "mixture_of_experts."
# Each case has its checkpoint, the operators that it must call, and the bound on its median error.
# Rounded inputs, or an operator's bfloat16 output, cause the larger errors.
CASES = {
    "gptq 4": (quantize, ["convert_from_uint4"], 1e-4),
    "gptq channels": (quantize, ["convert_from_uint4"], 1e-4),
    "awq": (quantize, ["convert_from_uint4"], 1e-4),
    "gptq 8": (quantize, [], 1e-4),
    "fp8 weights only": (quantize, ["cast_from_fp8"], 1e-3),
    "fp8 channels": (quantize, ["fp8_gemm_v2"], 0.1),
    "fp8 blocks": (quantize, ["fp8_gemm_v2"], 0.15),
    "fp8": (quantize, ["fp8_gemm_v2"], 0.15),
    "awq experts": (quantize_experts, ["convert_from_uint4", f"{FUSED}fused_weights"], 1e-4),
    "int8 experts": (quantize_experts, [f"{FUSED}fused_weights"], 1e-4),
    "fp8 blocks experts": (quantize_experts, [f"{FUSED}fp8_fused_weights_dynamic"], 0.15),
    "fp8 experts": (quantize_experts, [f"{FUSED}fp8_fused_weights"], 0.15),
    "mxfp4": (lambda folder, _: mxfp4_model(folder), [f"{FUSED}bias_mxfp4_fused_weights"], 0.01),
}
QUICK = ("gptq 4", "gptq channels", "fp8", "fp8 blocks experts", "awq experts", "mxfp4")


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {
        name: make(tmp_path_factory.mktemp("model"), name.removesuffix(" experts"))
        for name, (make, *_) in CASES.items()
    }


def observe(folders, settings):
    from habana_frameworks.torch._runtime import calls

    found = []
    for folder in folders:
        calls.clear()
        engine, observed = serve(folder, settings)
        sizes = [held_bytes(engine), engine.plan.memory.weights]
        found.append(observed | {"calls": [str(name) for name in calls], "sizes": sizes})
    return found


@pytest.mark.parametrize(
    ("card", "execution", "names"),
    [
        ("GAUDI2", "graphs", QUICK),
        pytest.param("GAUDI2", "graphs", tuple(CASES), marks=pytest.mark.release),
        pytest.param("GAUDI3", "compile", tuple(CASES), marks=pytest.mark.release),
    ],
)
def test_each_format_runs_packed_on_its_operators(models, card, execution, names):
    folders, settings = [models[name][0] for name in names], {"execution": execution}
    found = run_on_card(observe, folders, settings, variables=mode_variables(execution), name=card)
    for name, observed in zip(names, found, strict=True):
        _, operators, tolerance = CASES[name]
        stock = Reference(models[name][1], attn_implementation="eager").model
        assert errors(stock, observed["answers"]).median() < tolerance, name
        assert set(operators) <= set(observed["calls"]), name
        assert observed["stalls"] == [0, 0], name
        assert observed["sizes"][0] == pytest.approx(observed["sizes"][1], rel=0.06), name


@pytest.mark.release
def test_every_format_gives_one_trace_of_operators_that_the_card_has(models):
    cases = [(stored, {"minimal_buckets": True}) for stored, _ in models.values()]
    cases.append((models["awq"][0], {"kv_cache_dtype": "fp8_e4m3fn"}))
    found = run_on_card(trace_every_bucket, cases, variables={"PT_HPU_LAZY_MODE": "0"})
    assert (found["differing"], found["objections"]) == ([], [])


def test_gaudi_2_rounds_inputs_with_the_checkpoints_own_static_scales(models):
    stored, dequantized = models["fp8"]
    [observed] = run_on_card(observe, [stored], {"execution": "eager"}, variables=mode_variables("eager"))

    def median_error(scale):
        stock = Reference(dequantized).model
        for layer in stock.model.modules():
            if isinstance(layer, torch.nn.Linear):
                layer.register_forward_pre_hook(lambda _, args: rounded(args[0] / scale, 448) * scale)
        return errors(stock, observed["answers"]).median()

    assert median_error(0.02) < 1e-3 < 0.01 < median_error(0.03)


@pytest.mark.release
@pytest.mark.parametrize(
    ("card", "settings"),
    [("GAUDI", {}), ("GAUDI2", {"dtype": "float16"}), ("GAUDI2", {"disable_custom_kernels": True})],
)
def test_without_the_operators_every_format_equals_its_dequantized_form(models, card, settings):
    names, settings = ("awq", "fp8 blocks", "mxfp4"), settings | {"execution": "eager"}
    folders = [models[name][0] for name in names]
    found = run_on_card(observe, folders, settings, variables=mode_variables("eager"), name=card)
    for name, observed in zip(names, found, strict=True):
        stock = Reference(models[name][1], attn_implementation="eager").model
        assert errors(stock, observed["answers"]).median() < 0.01, name
        assert not [each for each in observed["calls"] if "fp8" in each or "int4" in each or "fp4" in each]


@pytest.mark.release
def test_the_fp8_flag_keeps_fp8_codes_and_rounds_any_others_again(models):
    folders, settings = [models[name][0] for name in ("fp8", "awq")], {"execution": "eager"}
    without, (fp8, awq) = (
        run_on_card(observe, folders, settings | flag, variables=mode_variables("eager"))
        for flag in ({}, {"quantize": "fp8"})
    )
    assert fp8["answers"] == without[0]["answers"]
    assert errors(dequantized_model(models["awq"][1], 240), awq["answers"]).median() < 1e-4


def train(stored, job):
    settings = {"adapter_dir": ".", "fine_tuning": True, "max_training_tokens": 128, "dtype": "float32"}
    return losses(work(open_with_adapters(stored, **settings)[0], JobFolder(Path(job))))


@pytest.mark.release
def test_an_adapter_trains_over_4_bit_weights(models, tmp_path):
    stored, dequantized = models["gptq 4"]
    folder, task = write_job(tmp_path / "job", save_adapter(dequantized, tmp_path / "start"), max_steps=4)
    own_losses = run_on_card(train, stored, str(folder.path), variables=mode_variables("eager"))
    assert_matches_peft(dequantized, folder, task, own_losses)


def transfer_blocks(folder):
    """Copies a request's first block to an unused one, and returns both as the connector would send them."""
    from habana_frameworks.torch import _compiler

    engine = serve(folder, {"kv_cache_dtype": "fp8_e4m3fn", "execution": "compile", "warmup": "off"})[0]
    runner, first_graph = engine.executor.worker.runner, len(_compiler.graphs)
    [transfer] = block_transfers(runner.state, runner.placements, engine.plan, engine.executor.worker.device)
    for placement in runner.placements:
        placement.places[:2] = 0, 1
    host = engine.executor.worker.device.allocate_on_host(3, transfer.block_bytes)
    transfer.save([(0, 0), (1, 1)], host)
    transfer.load([(1, 0)], host)
    transfer.save([(1, 2)], host)
    sent, before, after = host.tolist()
    whole_copies = [shape for graph in _compiler.graphs[first_graph:] for shape in graph.copied]
    return before != sent, after == sent, whole_copies


@pytest.mark.release
def test_a_compiled_transfer_moves_codes_and_scales_in_place(tmp_path):
    found = run_on_card(transfer_blocks, save_model(tmp_path), variables=mode_variables("compile"))
    assert found == [True, True, []]


def decode_with_an_fp8_cache(folder):
    """Returns the answers with the cache's products in FP8 and in float32, and the operators' counts."""
    from habana_frameworks.torch._runtime import calls

    found = []
    for is_disabled in (False, True):
        calls.clear()
        settings = {
            "kv_cache_dtype": "fp8_e4m3fn",
            "disable_custom_kernels": is_disabled,
            "execution": "graphs",
        }
        found.append(serve(folder, settings)[1] | {"products": calls["fp8_gemm_v2"]})
    return found


def test_decode_multiplies_by_the_fp8_cache_and_errs_about_as_the_cache_itself(tmp_path):
    folder = save_model(tmp_path)
    in_fp8, converted = run_on_card(decode_with_an_fp8_cache, folder, variables=mode_variables("graphs"))
    assert in_fp8["products"] > converted["products"] == 0
    assert in_fp8["stalls"] == [0, 0]
    own, caches = (errors(Reference(folder).model, each["answers"]).mean() for each in (in_fp8, converted))
    assert 0 < own < 2 * caches
