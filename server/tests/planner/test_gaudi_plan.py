"""Plans for a Gaudi card, made without one, from the settings that tgi-gaudi documents."""

import argparse

import pytest

from model_configs import LLAMA_2_7B, LLAMA_3_1_8B, config_folder
from tgi_server.config.arguments import add_flags, read_settings
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.planner import DoesNotFitError
from tgi_server.planner.report import as_json
from tgi_server.platforms.hpu.spec import choose_mode
from tgi_server.protocol.errors import StartupError

GIB = 2**30
GRAPHS = "ENABLE_HPU_GRAPH=true LIMIT_HPU_GRAPH=true"
FLASH = "USE_FLASH_ATTENTION=true FLASH_ATTENTION_RECOMPUTE=true"
BUCKETS = (
    "MAX_TOTAL_TOKENS=2048 PREFILL_BATCH_BUCKET_SIZE=2 BATCH_BUCKET_SIZE=32 PAD_SEQUENCE_TO_MULTIPLE_OF=256"
)
LIMITS = "--max-input-length 1024 --max-total-tokens 2048 --max-batch-prefill-tokens 2048"
# The settings of tgi-gaudi's documented 16-bit commands for one card.
QUICK_START = f"{GRAPHS} {FLASH} --max-input-tokens 1024 --max-total-tokens 2048"
TUNED = (
    f"TEXT_GENERATION_SERVER_IGNORE_EOS_TOKEN=true {BUCKETS} {GRAPHS} {FLASH} {LIMITS} "
    "--max-batch-total-tokens 65536 --max-waiting-tokens 7 --waiting-served-ratio 1.2 "
    "--max-concurrent-requests 64"
)


def plan(folder, model, line):
    parser = argparse.ArgumentParser()
    add_flags(parser)
    words = [*line.split(), "--model-id", config_folder(folder, model), "--device-memory", "96GiB"]
    variables = dict(word.split("=") for word in words if "=" in word)
    config, _ = read_settings(parser.parse_args([word for word in words if "=" not in word]), variables)
    return as_json(create_engine_config(config, plan_only=True).plan)


def test_llama_2_7b_fits_with_graphs_and_a_cache_of_32_gib(tmp_path):
    result = plan(tmp_path, LLAMA_2_7B, f"{GRAPHS} {BUCKETS} {LIMITS} --max-batch-total-tokens 65536")
    memory = result["memory_bytes"]
    assert result["device"] == "hpu"
    assert result["execution"] == "graphs"
    assert result["dtype"] == "bfloat16"
    assert "ENABLE_HPU_GRAPH" in result["execution_reason"]
    assert result["kv_cache_tokens"] == 65536
    assert memory["kv_cache"] == 32 * GIB
    assert memory["weights"] == 2 * 6_738_415_616
    assert 5 * GIB < memory["graphs"] < memory["total"] <= memory["available"] == 96 * GIB
    assert {bucket["rows"] for bucket in result["decode_buckets"]} == {32, 64, 96, 128}
    assert {bucket["tokens"] for bucket in result["prefill_buckets"]} == set(range(256, 2049, 256))


def test_a_million_tokens_are_refused_with_a_budget_that_fits(tmp_path):
    line = f"{GRAPHS} {BUCKETS} {LIMITS} --max-batch-total-tokens"
    with pytest.raises(DoesNotFitError, match=r"KV cache 512\.00 GiB") as refusal:
        plan(tmp_path, LLAMA_2_7B, f"{line} 1048576")
    budget = int(str(refusal.value).rpartition("--max-batch-total-tokens ")[2])
    assert 100_000 < plan(tmp_path, LLAMA_2_7B, f"{line} {budget}")["kv_cache_tokens"] <= budget


@pytest.mark.parametrize(
    ("model", "line"), [(LLAMA_2_7B, QUICK_START), (LLAMA_2_7B, TUNED), (LLAMA_3_1_8B, TUNED)]
)
def test_the_documented_tgi_gaudi_settings_give_a_plan(tmp_path, model, line):
    result = plan(tmp_path, model, line)
    assert result["execution"] == "graphs"
    assert result["max_input_tokens"] == 1024
    assert result["max_total_tokens"] == 2048
    assert result["kv_cache_tokens"] >= 65536


def test_graphs_and_attention_without_flash_cost_memory(tmp_path):
    def memory(line):
        return plan(tmp_path, LLAMA_2_7B, f"{line} --max-batch-total-tokens 8192")["memory_bytes"]

    compiled = memory("")
    assert 0 == compiled["graphs"] < memory(GRAPHS)["graphs"] < memory("ENABLE_HPU_GRAPH=true")["graphs"]
    assert memory("USE_FLASH_ATTENTION=false")["workspace"] > compiled["workspace"] + GIB


ALL, NO_PREFILL = ("prefill", "decode", "sample"), ("decode", "sample")


@pytest.mark.parametrize(
    ("settings", "execution", "graph_kinds", "reason"),
    [
        ({}, "compile", (), "default"),
        ({"enable_hpu_graph": False}, "compile", (), "default"),
        ({"enable_hpu_graph": True}, "graphs", ALL, "ENABLE_HPU_GRAPH=true"),
        ({"enable_hpu_graph": True, "limit_hpu_graph": True}, "graphs", NO_PREFILL, "LIMIT_HPU_GRAPH"),
        ({"pt_hpu_lazy_mode": True}, "graphs", ALL, "PT_HPU_LAZY_MODE=1"),
        ({"pt_hpu_lazy_mode": True, "enable_hpu_graph": False}, "graphs", (), "nothing captured"),
        (
            {"pt_hpu_lazy_mode": False, "enable_hpu_graph": True},
            "compile",
            (),
            "ENABLE_HPU_GRAPH cannot apply",
        ),
        (
            {"execution": "graphs", "pt_hpu_lazy_mode": False, "enable_hpu_graph": False},
            "graphs",
            ALL,
            "--execution",
        ),
        ({"execution": "eager", "pt_hpu_lazy_mode": True}, "eager", (), "--execution"),
    ],
)
def test_the_mode_follows_the_flag_then_lazy_mode_then_the_graph_switch(
    settings, execution, graph_kinds, reason
):
    mode = choose_mode(Config.from_settings(model_id="m", **settings))
    assert mode.execution == execution
    assert mode.graph_kinds == graph_kinds
    assert reason in mode.reason


def test_device_hpu_without_the_gaudi_software_is_a_clear_error():
    with pytest.raises(StartupError, match=r"No Gaudi card .* not installed.* give --device cpu"):
        create_engine_config(Config.from_settings(model_id="m", device="hpu"))
