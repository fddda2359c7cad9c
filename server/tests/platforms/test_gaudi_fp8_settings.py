"""FP8's settings and files, as far as they can be judged without a card."""

import json
import os

import numpy as np
import pytest

from model_configs import LLAMA_2_7B, LLAMA_3_1_8B, config_folder
from test_gaudi_plan import GIB, TUNED, plan
from tgi_server.config.config import Config
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.planner.report import describe
from tgi_server.platforms.hpu.fp8 import selection
from tgi_server.platforms.hpu.fp8.quant_config import read_quant_config
from tgi_server.protocol.errors import ConfigError
from tgi_server.tools.measure import measure

HEAD = 32000 * 4096
LAYERS = 6_607_077_376 - HEAD
CHANNELS = 32 * (5 * 4096 + 2 * 11008)
QUANTIZE = {
    "method": "HOOKS",
    "mode": "QUANTIZE",
    "scale_method": "maxabs_hw",
    "blocklist": {"types": [], "names": ["lm_head"]},
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = config_folder(tmp_path_factory.mktemp("llama"), LLAMA_2_7B)
    return create_engine_config(
        Config.from_settings(model_id=folder, device_memory=96 * GIB), plan_only=True
    ).structure.spec


def with_file(**fields):
    with open("quant.json", "w") as file:
        json.dump(QUANTIZE | fields, file)
    return Config.from_settings(model_id="my model", quant_config="quant.json")


def write_statistics(names, ending="", peak=3.0):
    """In INC's format, with entries for attention modules as optimum-habana's files have."""
    attention = [f"model.layers.0.self_attn.{name}" for name in ("matmul_qk", "k_cache")]
    nodes = {name: {"inputs": [np.full((1, 1), peak, np.float32)]} for name in [*names, *attention]}
    os.makedirs("hqt_output", exist_ok=True)
    np.savez(f"hqt_output/measure_hooks_maxabs{ending}.npz", {"Mode": "DynamicRange", "Nodes": nodes})


def names_of(model):
    return [linear.name for linear in model.linears]


@pytest.mark.parametrize("model", [LLAMA_2_7B, LLAMA_3_1_8B])
def test_the_forks_fp8_lines_give_a_plan_with_no_card_and_no_files(tmp_path, model):
    made = plan(tmp_path, model, f"QUANT_CONFIG=./quantization_config/maxabs_quant.json {TUNED}")
    assert made["execution"] == "graphs"
    assert made["kv_cache_tokens"] == 65536
    assert made["quantization"].startswith("225 of 225 linear layers, by Intel Neural Compressor")
    assert made["memory_bytes"]["weights"] < 8.1 * GIB
    assert "maxabs_quant.json and its statistics, which are not here" in made["unchecked"][-1]


def test_the_plan_counts_a_byte_for_each_weight_and_cached_value(tmp_path):
    made = plan(tmp_path, LLAMA_2_7B, f"--quantize fp8 --kv-cache-dtype fp8_e4m3fn {TUNED}")
    assert made["memory_bytes"]["weights"] == 2 * 6_738_415_616 - LAYERS + 4 * CHANNELS
    assert made["memory_bytes"]["kv_cache"] == 16 * GIB * (128 + 2) // 128  # each head has a scale
    assert made["kv_cache_dtype"] == "float8_e4m3fn"
    assert made["quantization"].startswith("224 of 225")


def test_a_plan_without_a_card_notes_missing_statistics_and_goes_on(tmp_path):
    with_file()
    folder = config_folder(tmp_path, LLAMA_2_7B)
    config = Config.from_settings(model_id=folder, quant_config="quant.json", device_memory=96 * GIB)
    rows = dict(describe(create_engine_config(config, plan_only=True).plan))
    assert rows["FP8 weights"].startswith("224 of 225")
    assert "there are no statistics at" in rows["Not checked"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--quantize eetq", "--quantize cannot be 'eetq': only fp8"),
        ("--quantize awq", "--quantize awq cannot be honoured: the checkpoint is not stored so"),
        ("--kv-cache-dtype int4", "--kv-cache-dtype cannot be 'int4'"),
        ("--device cpu --quantize fp8", "--quantize fp8 cannot be honoured on the CPU: FP8 needs a Gaudi"),
        ("--device cpu QUANT_CONFIG=q.json", "QUANT_CONFIG cannot be honoured on the CPU: FP8 needs a Gaudi"),
    ],
)
def test_other_methods_and_devices_are_refused_by_name(tmp_path, line, message):
    with pytest.raises(ConfigError, match=message):
        plan(tmp_path, LLAMA_2_7B, line)


@pytest.mark.parametrize("ending", ["", "_0_1"])
def test_optimum_habanas_statistics_for_one_card_apply(llama, ending):
    write_statistics(names_of(llama), ending)
    chosen = selection.select(with_file(), llama)
    assert list(chosen.linears) == names_of(llama)[:-1]
    assert chosen.statistics.input_peaks["model.layers.31.mlp.down_proj"] == 3


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda names: None, "there are no statistics at .*measure_hooks_maxabs.npz"),
        (lambda names: [write_statistics(names, f"_{rank}_8") for rank in range(8)], "measured on 8 cards"),
        (lambda names: write_statistics(names[7:]), "lacks 7 of 224 .* model.layers.0.self_attn.q_proj"),
        (lambda names: write_statistics([*names, "model.layers.32.mlp.up_proj"]), "on another model"),
        (lambda names: write_statistics(names, peak=np.inf), "holds inf"),
        (lambda names: write_statistics([Trap()]), "mkdir, which is not an array"),
    ],
)
def test_unusable_statistics_are_refused_with_the_command_that_measures(llama, write, cause):
    write(names_of(llama))
    with pytest.raises(ConfigError, match=cause) as refusal:
        selection.select(with_file(), llama)
    assert str(refusal.value).endswith(
        "QUANT_CONFIG=quant.json text-generation-server measure --model-id 'my model' --prompts prompts.txt"
    )
    assert not os.path.exists("sprung")


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"blocklist": {}}, 225),
        ({"allowlist": {"types": ["Linear", "Matmul"]}}, 224),
        ({"whitelist": {"names": ["mlp"]}, "blocklist": {"names": [r"layers\.0\."]}}, 93),
        ({"blocklist": {"names": "v_proj"}}, 193),
    ],
)
def test_the_lists_choose_the_layers(llama, fields, count):
    assert len(selection.select(with_file(scale_method="unit_scale", **fields), llama).linears) == count


def test_keys_and_names_that_mean_nothing_are_pointed_out(llama, caplog):
    config = with_file(scale_method="unit_scale", blocklist={"names": ["lm-head"]}, scale_methd="maxabs_pow2")
    assert len(selection.select(config, llama).linears) == 225
    assert "ignored: scale_methd" in caplog.text
    assert "'lm-head' in QUANT_CONFIG has no effect" in caplog.text


def test_unmeasured_layers_stay_exact_if_the_file_says_so(llama):
    write_statistics(names_of(llama)[7:])
    assert len(selection.select(with_file(ignore_modules_wo_measures="True"), llama).linears) == 217


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"mode": "measure"}, "a server cannot measure.* text-generation-server measure --model-id"),
        ({"mode": "LOAD"}, '"mode" is "LOAD"; give QUANTIZE or MEASURE'),
        ({"observer": "shape"}, '"observer" is "shape"'),
        ({"fake_quant": True}, '"fake_quant" is for training'),
        ({"Mode": "MEASURE"}, 'gives "mode" twice'),
        ({"dump_stats_path": 3}, '"dump_stats_path" must be a path'),
        ({"blocklist": ["lm_head"]}, '"blocklist" must be a JSON object'),
        ({"blocklist": {"name": ["lm_head"]}}, '"blocklist" has "name"'),
        ({"blocklist": {"names": ["*head"]}}, "is not a regular expression"),
        ({"blocklist": {"types": ["Linear"]}}, "leave no layer to quantize"),
    ],
)
def test_a_wrong_file_is_refused_with_the_key_at_fault(llama, fields, message):
    with pytest.raises(ConfigError, match=message):
        selection.select(with_file(**fields), llama)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot be read"),
        (b"", "not valid JSON"),
        (b"\xff\x00\x01", "not valid JSON"),
        (b"[]", "object"),
    ],
)
def test_a_file_that_is_no_config_is_refused(tmp_path, content, message):
    if content is not None:
        (tmp_path / "quant.json").write_bytes(content)
    with pytest.raises(ConfigError, match=f"QUANT_CONFIG=quant.json .*{message}"):
        read_quant_config("quant.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = (
        '{\r\n "Mode": "quantize",\r\n "SCALE_METHOD": "MaxAbs_HW ",\r\n "Blacklist": {"Names": ["lm_head"]}}'
    )
    (tmp_path / "windows.json").write_bytes(text.encode(encoding))
    assert read_quant_config("windows.json") == read_quant_config(with_file().model.quant_config)


def test_recipes_are_kept_apart_by_method_and_statistics(llama):
    keys = [
        selection.cache_key(Config.from_settings(model_id="m", quantize=value)) for value in (None, "fp8")
    ]
    for peak, method in ((1, "maxabs_hw"), (2, "maxabs_hw"), (2, "maxabs_pow2")):
        write_statistics(names_of(llama), peak=peak)
        keys.append(selection.cache_key(with_file(scale_method=method)))
    assert len(set(map(tuple, keys))) == 5


def test_scale_patching_is_off_for_the_methods_that_reject_it():
    assert selection.allows_scale_patching(with_file())
    assert not selection.allows_scale_patching(
        with_file(scale_method="act_maxabs_hw_weights_pcs_maxabs_pow2")
    )


def test_measuring_needs_a_config_and_a_card(tmp_path):
    folder = config_folder(tmp_path, LLAMA_2_7B | {"num_hidden_layers": 1, "vocab_size": 64})
    with pytest.raises(ConfigError, match="QUANT_CONFIG is not set"):
        measure(Config.from_settings(model_id=folder), ["text"])
    with pytest.raises(ConfigError, match="cpu device cannot measure"):
        measure(Config.from_settings(model_id=folder, device="cpu", quant_config="quant.json"), ["text"])
