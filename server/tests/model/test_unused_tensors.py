"""Every tensor of a checkpoint is used, known to be harmless, or refused by name."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from peft_reference import adapted, save_adapter
from quantized_models import quantize, set_quantization_config
from references import Reference
from shard_threads import serve_in_shards
from small_models import SIZES, greedy, open_engine, open_with_adapters, run, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.config.parallel import ParallelLayout
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.artifacts.manifest import MODEL, Manifest, write_manifest
from tgi_server.model.artifacts.weights import write_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.loading import load_model
from tgi_server.model.parallel.partition import RankPartition
from tgi_server.protocol.errors import StartupError

REQUEST = greedy(0, 20, 4, score_prompt=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


def with_tensors(source, folder, tensors, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    save_file(
        load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"}
    )
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def load(folder, **settings):
    return load_model(
        create_engine_config(Config.from_settings(model_id=folder, disable_custom_kernels=True, **settings))
    )


def assert_matches(stock, outputs):
    scores = [each.logprob for each in (*outputs[0].prompt_scores, *(output.token for output in outputs))]
    assert scores == pytest.approx(stock.logprobs([*REQUEST.prompt_ids, *token_ids(outputs)]), abs=1e-3)


def scaled_awq(folder, family, activation):
    """Returns an AWQ checkpoint with activation scales, and the same model dequantized without them.

    The third result is a function that adds the scales to a reference of the dequantized model.
    """
    stored, dequantized = quantize(folder, "awq", family)
    width = 96 if family == "starcoder2" else 256
    scales = {
        activation.format(layer): 0.5 + torch.rand(width, generator=torch.Generator().manual_seed(layer))
        for layer in range(2)
    }

    def add_scales(stock):
        for name, module in stock.model.named_modules():
            if (divisor := scales.get(name.removeprefix("base_model.model."))) is not None:
                module.register_forward_hook(lambda _, args, output, divisor=divisor: output / divisor)
        return stock

    tensors = {f"{name}.scales": each for name, each in scales.items()}
    return with_tensors(stored, folder / "scaled", tensors), dequantized, add_scales


@pytest.fixture(scope="module")
def starcoder(tmp_path_factory):
    return scaled_awq(tmp_path_factory.mktemp("awq"), "starcoder2", "model.layers.{}.mlp.act")


def test_awq_activation_scales_are_applied_and_exported(starcoder, tmp_path):
    stored, dequantized, add_scales = starcoder
    stock, config = add_scales(Reference(dequantized)), Config.from_settings(model_id=stored)
    assert_matches(stock, run(open_engine(stored, execution="graphs"), REQUEST)[0])
    write_model(tmp_path / "exported", Checkpoint(config), config, "float32")
    assert_matches(stock, run(open_engine(str(tmp_path / "exported")), REQUEST)[0])


def test_awq_activation_scales_are_split_under_tensor_parallelism(starcoder, monkeypatch):
    stored, dequantized, add_scales = starcoder
    for outputs in serve_in_shards(stored, 2, REQUEST, monkeypatch, execution="eager"):
        assert_matches(add_scales(Reference(dequantized)), outputs)


def test_an_adapter_sees_the_scaled_activation(starcoder, tmp_path):
    stored, dequantized, add_scales = starcoder
    adapter = save_adapter(dequantized, tmp_path, size=0.1, target_modules=["c_proj"])
    engine, versions = open_with_adapters(stored, lora_adapters=(adapter,))
    request = greedy(0, 20, 4, score_prompt=True, adapter=versions[adapter])
    assert_matches(add_scales(adapted(dequantized, adapter)), run(engine, request)[0])


def test_awq_activation_scales_are_applied_to_blooms_own_activation(tmp_path):
    stored, dequantized, add_scales = scaled_awq(tmp_path, "bloom", "transformer.h.{}.mlp.gelu_impl")
    assert_matches(add_scales(Reference(dequantized)), run(open_engine(stored), REQUEST)[0])


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.self_attn.q_proj.bias",
        "model.layers.1.self_attn.q_norm.weight",
        "model.layers.2.input_layernorm.weight",
        "lm_head.bias",
        "norm.weight",  # a second copy
    ],
)
def test_a_tensor_that_nothing_reads_is_named(llama, tmp_path, name):
    with pytest.raises(StartupError, match=f"hold {name}, which"):
        load(with_tensors(llama, tmp_path, {name: torch.ones(64)}))


def test_every_tensor_and_pipeline_rank_reaches_the_same_verdict(llama, tmp_path):
    folder = with_tensors(llama, tmp_path, {"model.layers.1.mlp.up_proj.bias": torch.ones(104)})
    clean, faulty = (
        create_engine_config(Config.from_settings(model_id=each, disable_custom_kernels=True))
        for each in (llama, folder)
    )
    for rank_info in ParallelLayout(tensor=2, pipeline=2).rank_infos(0):
        load_model(clean, RankPartition(clean.structure, rank_info))
        with pytest.raises(StartupError, match=r"layers\.1\.mlp\.up_proj\.bias"):
            load_model(faulty, RankPartition(faulty.structure, rank_info))


def test_tensors_that_cannot_change_the_answer_are_accepted(llama, tmp_path):
    names = (
        "model.layers.0.self_attn.rotary_emb.inv_freq",
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.mlp.up_proj.input_scale",
        "model.layers.2.eh_proj.weight",
        "v_head.summary.weight",
    )
    tensors = {name: torch.ones(8) for name in names} | {"model.layers.0.mlp.up_proj.bias": torch.zeros(104)}
    folder = with_tensors(llama, tmp_path, tensors, num_nextn_predict_layers=1)
    assert_matches(Reference(llama), run(open_engine(folder), REQUEST)[0])


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="needs transformers 5")
def test_an_unserved_vision_encoder_is_accepted_but_no_extra_text_tensor(tmp_path):
    text = SIZES | {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 48, "pad_token_id": 0}
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    sizes = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 16)
    config = transformers.Llama4Config(text_config=text, vision_config=vision | sizes)
    transformers.Llama4ForConditionalGeneration(config).save_pretrained(whole := tmp_path / "whole")
    load(str(whole))
    name = "language_model.model.layers.0.self_attn.o_proj.bias"
    with pytest.raises(StartupError, match=f"hold {name}, which"):
        load(with_tensors(whole, tmp_path / "more", {name: torch.ones(64)}))


def test_an_artifact_that_was_exported_without_the_check_still_opens(llama, tmp_path, caplog):
    with_tensors(llama, tmp_path / MODEL, {"extra_head.weight": torch.ones(4)})
    no_settings = {name: {} for name in ("settings", "device_settings", "limits")}
    (tmp_path / "compiled").mkdir()
    write_manifest(tmp_path, Manifest(source=llama, releases={}, device="hpu", replica=(1, 1), **no_settings))
    # The artifact's compile cache is empty, and building the CPU kernels into it would take most of the time.
    engine = open_engine(str(tmp_path), disable_custom_kernels=True)
    assert_matches(Reference(llama), run(engine, REQUEST)[0])
    assert "extra_head.weight" in caplog.text


def test_layers_are_left_out_only_when_the_operator_asks(llama, tmp_path):
    assert len(load(llama, config_override='{"num_hidden_layers": 1}').layers) == 1
    with pytest.raises(StartupError, match=r"hold model\.layers\.1\..* and 6 more"):
        load(with_tensors(llama, tmp_path, {}, num_hidden_layers=1))


@pytest.mark.parametrize(
    ("name", "part"), [("awq", "g_idx"), ("fp8", "pre_quant_scale"), ("gptq 4", "weight")]
)
def test_an_unknown_tensor_of_a_quantized_layer_is_named(tmp_path, name, part):
    stored, _ = quantize(tmp_path, name)
    key = f"model.layers.0.mlp.up_proj.{part}"
    with pytest.raises(StartupError, match=key):
        load(with_tensors(stored, tmp_path / "more", {key: torch.ones(64)}))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_method": "fp8", "online_hadamard": True}, "online_hadamard"),
        ({"quant_method": "awq", "w_bit": 3}, "bits is 3"),
        ({"quant_method": "gptq", "bits": 4, "data_type": "mx_fp"}, "data_type"),
    ],
)
def test_a_quantization_setting_that_is_not_understood_is_named(tmp_path, settings, name):
    Path(tmp_path, "config.json").write_text('{"model_type": "llama"}')
    set_quantization_config(tmp_path, settings)
    with pytest.raises(StartupError, match=name):
        Checkpoint(Config.from_settings(model_id=str(tmp_path)))
