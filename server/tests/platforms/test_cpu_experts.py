"""Mixtures of experts on the CPU, where each token runs through its own experts only."""

import logging

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file, save_file

import families
from small_models import (
    check_batch_matches_transformers,
    greedy,
    open_engine,
    open_with_adapters,
    run,
    save_family,
)
from tgi_patches import experts

QWEN = families.BY_NAME["Qwen 3 MoE"]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("qwen"), QWEN, num_experts=12, num_experts_per_tok=4)


@pytest.mark.parametrize(
    ("name", "execution"),
    [
        ("Qwen 3 MoE", "eager"),
        ("Qwen 2 MoE", "graphs"),
        pytest.param("Mixtral", "graphs", marks=pytest.mark.release),
        pytest.param("DeepSeek 2", "graphs", marks=pytest.mark.release),
        pytest.param("DeepSeek 3", "graphs", marks=pytest.mark.release),
        pytest.param("Qwen 3 MoE", "compile", marks=pytest.mark.release),
    ],
)
def test_grouped_experts_equal_transformers(tmp_path, monkeypatch, name, execution):
    folder = save_family(tmp_path, families.BY_NAME[name])
    engine = open_engine(folder, execution=execution)
    monkeypatch.delattr(experts, "_run_all_experts")
    check_batch_matches_transformers(engine, folder)


@pytest.mark.parametrize("precision", [{"dtype": "bfloat16"}, {"quantize": "int8"}], ids=str)
def test_neighbours_and_chunks_change_no_bit(qwen, monkeypatch, caplog, precision):
    caplog.set_level(logging.INFO)
    whole, chunked = (
        open_engine(qwen, execution="graphs", max_batch_prefill_tokens=tokens, **precision)
        for tokens in (128, 13)
    )
    monkeypatch.delattr(experts, "_run_all_experts")
    requests = [greedy(number, length, 8) for number, length in enumerate([98, 1, 15, 41, 66])]
    alone = [[output.token for output in run(whole, request)[0]] for request in requests]
    assert [[output.token for output in outputs] for outputs in run(chunked, *requests)] == alone
    assert "run in torch" not in caplog.text


def test_the_plan_counts_the_active_experts(qwen):
    four, eight = (
        open_engine(qwen, quantize="int8", max_batch_size=1, config_override=override).plan
        for override in ("{}", '{"num_experts_per_tok": 8}')
    )
    assert (four.cost.expert_share, eight.cost.expert_share) == (4 / 12, 8 / 12)
    outputs_of_four_more_experts = 40 * 4 * (2 * 32 + 64) * torch.float32.itemsize  # for 40 tokens
    assert eight.memory.workspace - four.memory.workspace >= outputs_of_four_more_experts


@pytest.mark.parametrize("target", ["up_proj", "down_proj"])
def test_an_adapter_on_one_projection_of_the_experts_equals_its_merged_weights(qwen, tmp_path, target):
    torch.manual_seed(0)
    weights, adapter = load_file(f"{qwen}/model.safetensors"), {}
    for name, weight in weights.items():
        if name.endswith(f"{target}.weight"):
            lora_a, lora_b = 0.2 * torch.randn(2, weight.shape[1]), 0.2 * torch.randn(len(weight), 2)
            stem = f"base_model.model.{name.removesuffix('.weight')}"
            adapter |= {f"{stem}.lora_A.weight": lora_a, f"{stem}.lora_B.weight": lora_b}
            weight += lora_b @ lora_a
    LoraConfig(r=2, lora_alpha=2, target_modules=[target]).save_pretrained(folder := tmp_path / "adapter")
    save_file(adapter, folder / "adapter_model.safetensors")
    merged = save_family(tmp_path / "merged", QWEN, num_experts=12, num_experts_per_tok=4)
    save_file(weights, f"{merged}/model.safetensors", {"format": "pt"})

    engine, versions = open_with_adapters(qwen, lora_adapters=(f"a={folder}",))
    [outputs] = run(engine, greedy(0, 20, 5, adapter=versions["a"]))
    [expected] = run(open_engine(merged), greedy(0, 20, 5))
    wanted = [output.token.logprob for output in expected]
    assert [output.token.logprob for output in outputs] == pytest.approx(wanted, abs=1e-3)
