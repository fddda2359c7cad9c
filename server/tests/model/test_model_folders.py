"""A folder that transformers, PEFT or TGI loads is read from the same files here, locally and from a Hub."""

import codecs
import io
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save

from loopback_hub import loopback_hub, use_hub
from peft_reference import adapted, save_adapter
from quantized_models import GROUP, quantize
from references import Reference
from small_models import greedy, open_engine, run, save_model, token_ids
from tgi_server.config.config import Config
from tgi_server.executor.create_engine import engine_info
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.saving import save_config_and_tokenizer
from tgi_server.protocol.errors import StartupError

MODEL, COMMIT, NEWER_COMMIT = "acme/small", "a" * 40, "b" * 40
CONFIG = {"config.json": b'{"model_type": "gpt2"}'}
RIGHT, WRONG = save({"weight": torch.tensor([1])}), save({"weight": torch.tensor([0])})
REQUEST = greedy(0, 9, new_tokens=6)


def pickled(value):
    torch.save({"weight": torch.tensor([value])}, buffer := io.BytesIO())
    return buffer.getvalue()


def as_json(**content):
    return json.dumps(content).encode()


def index(*shards):
    return as_json(metadata={}, weight_map={f"tensor{number}": name for number, name in enumerate(shards)})


def files_of(folder):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def generate(model_id, **settings):
    return token_ids(*run(open_engine(str(model_id), **settings), REQUEST))


def weight_of(model_id, **settings):
    return Checkpoint(Config.from_settings(model_id=model_id, **settings)).weights().read("weight").item()


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with loopback_hub(MODEL, COMMIT, {}) as hub:
        use_hub(monkeypatch, hub, tmp_path / "hub")
        yield hub


@pytest.fixture(params=["folder", "hub"])
def publish(request, tmp_path):
    """A function that publishes files as a model, in a folder or on a Hub, and returns the model id."""

    def as_folder(files):
        for name, content in files.items():
            (tmp_path / "model" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "model" / name).write_bytes(content)
        return str(tmp_path / "model")

    def on_hub(files):
        request.getfixturevalue("hub").files = files
        return MODEL

    return as_folder if request.param == "folder" else on_hub


LAYOUTS = {
    "one file beside a stale index": {
        "model.safetensors": RIGHT,
        "model.safetensors.index.json": index("gone"),
    },
    "one file beside older shards": {
        "model.safetensors": RIGHT,
        "model.safetensors.index.json": index("model-1.safetensors"),
        "model-1.safetensors": WRONG,
    },
    "a pickle beside stale indexes": {
        "pytorch_model.bin": pickled(1),
        "pytorch_model.bin.index.json": index("gone.bin"),
        "model.safetensors.index.json": index("gone.safetensors"),
    },
    "a damaged index of the other format": {"model.safetensors": RIGHT, "pytorch_model.bin.index.json": b"{"},
    "shards beside Mistral's own file": {
        "model.safetensors.index.json": index("model-1.safetensors"),
        "model-1.safetensors": RIGHT,
        "consolidated.safetensors": WRONG,
    },
    "shards in a subfolder": {
        "model.safetensors.index.json": index("parts/[1].safetensors"),
        "parts/[1].safetensors": RIGHT,
    },
    "the file that the config names": {
        "config.json": as_json(model_type="gpt2", transformers_weights="final.safetensors"),
        "final.safetensors": RIGHT,
        "model.safetensors": WRONG,
    },
    "shards with no index": {
        "model-00001-of-00002.safetensors": save({"bias": torch.ones(1)}),
        "model-00002-of-00002.safetensors": RIGHT,
    },
    "another name beside the original's index": {
        "4bit.safetensors": RIGHT,
        "pytorch_model.bin.index.json": index("gone.bin"),
        "original/model.safetensors": WRONG,
    },
    "the file that AutoGPTQ names": {
        "quantize_config.json": as_json(bits=4, model_file_base_name="gptq_model-4bit"),
        "gptq_model-4bit.safetensors": RIGHT,
        "gptq_model-8bit.safetensors": WRONG,
    },
    "a pickle among a trainer's files": {
        "model.pt": pickled(1),
        "training_args.bin": b"",
        "optimizer.pt": b"",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_weight_files_are_those_that_transformers_or_tgi_loads(publish, monkeypatch, layout):
    model_id = publish(CONFIG | LAYOUTS[layout])
    assert weight_of(model_id) == 1
    go_offline(monkeypatch)
    assert weight_of(model_id) == 1


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"a.safetensors": RIGHT, "b.safetensors": WRONG},
            "Both a.safetensors and b.safetensors .* hold weight",
        ),
        (
            {"model.safetensors.index.json": index("a.safetensors", "b.safetensors"), "a.safetensors": RIGHT},
            "has no b.safetensors",
        ),
        (
            {"model.safetensors.index.json": index("../a.safetensors"), "a.safetensors": RIGHT},
            "does not map weights to its folder's",
        ),
    ],
)
def test_weights_that_are_not_one_whole_model_are_refused(publish, files, cause):
    with pytest.raises(StartupError, match=cause):
        weight_of(publish(CONFIG | files))


def test_only_the_chosen_weights_and_the_small_files_download(hub):
    unwanted = {"pytorch_model.bin": b"", "onnx/config.json": b"", "code.py": b""}
    hub.files = CONFIG | LAYOUTS["one file beside older shards"] | unwanted
    weight_of(MODEL)
    assert sorted(hub.downloads) == ["config.json", "model.safetensors", "model.safetensors.index.json"]


@pytest.mark.parametrize(
    ("kind", "weights", "name", "settings"),
    [
        ("gptq 4", "gptq_model-4bit.safetensors", "quantize_config.json", {"bits": 4, "group_size": GROUP}),
        (
            "awq",
            "awq.safetensors",
            "quant_config.json",
            {"w_bit": 4, "q_group_size": GROUP, "version": "GEMM"},
        ),
    ],
)
def test_quantization_settings_are_read_from_a_separate_file(tmp_path, kind, weights, name, settings):
    stored, dequantized = map(Path, quantize(tmp_path, kind))
    (stored / "model.safetensors").rename(stored / weights)
    shutil.copy(dequantized / "config.json", stored)
    (stored / name).write_text(json.dumps(settings))
    tokens = generate(stored)
    assert tokens == Reference(dequantized).greedy_choices(REQUEST.prompt_ids, tokens)


def test_quantize_fp8_is_accepted_on_the_cpu_only_for_an_fp8_checkpoint(tmp_path):
    stored, dequantized = map(str, quantize(tmp_path, "fp8"))
    tokens = generate(stored, quantize="fp8")
    assert tokens == Reference(dequantized).greedy_choices(REQUEST.prompt_ids, tokens)
    with pytest.raises(StartupError, match="FP8 needs a Gaudi"):
        generate(dequantized, quantize="fp8")


@pytest.fixture(scope="module")
def adapter(llama, tmp_path_factory):
    """A LoRA adapter's folder, and the tokens that PEFT generates with it."""
    folder = save_adapter(llama, tmp_path_factory.mktemp("adapter"), size=0.3)
    tokens = adapted(llama, folder).greedy(REQUEST.prompt_ids, REQUEST.max_new_tokens, eos_token_id=None)
    assert tokens != generate(llama)
    return folder, tokens


def test_an_adapter_saved_with_its_base_config_is_served_as_an_adapter(llama, adapter, publish):
    folder, tokens = adapter
    assert generate(publish(files_of(folder) | {"config.json": files_of(llama)["config.json"]})) == tokens


def test_adapter_weights_are_found_under_another_name(llama, adapter, publish):
    files = files_of(adapter[0])
    files["lora.safetensors"] = files.pop("adapter_model.safetensors")
    checkpoint = Checkpoint(Config.from_settings(model_id=llama, lora_adapters=(f"own={publish(files)}",)))
    assert checkpoint.adapters["own"].weights == files["lora.safetensors"]


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="transformers 4 takes the named base")
def test_an_adapter_beside_a_whole_model_is_applied_to_it(llama, adapter, tmp_path):
    for source in (llama, adapter[0]):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    tokens = generate(tmp_path)
    assert tokens == Reference(str(tmp_path)).greedy_choices(REQUEST.prompt_ids, tokens) == adapter[1]


def test_an_offline_start_uses_a_cache_that_transformers_filled(llama, hub, monkeypatch):
    hub.files = files_of(llama) | {"LICENSE.txt": b"", "trainer_state.json": b"{}"}
    expected = generate(llama)
    transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    transformers.AutoTokenizer.from_pretrained(MODEL)
    # Listing the repository lets the Hub client see that the snapshot lacks files.
    snapshot_download(MODEL, allow_patterns=["config.json"])
    assert "LICENSE.txt" not in hub.downloads
    go_offline(monkeypatch)
    assert generate(MODEL) == expected


def test_an_offline_start_works_after_a_plan_saw_a_newer_commit(llama, hub, monkeypatch):
    hub.files = files_of(llama)
    before = generate(MODEL)
    negated = {name: -tensor for name, tensor in load_file(Path(llama, "model.safetensors")).items()}
    hub.commit, hub.files = NEWER_COMMIT, hub.files | {"model.safetensors": save(negated, {"format": "pt"})}
    planned = create_engine_config(Config.from_settings(model_id=MODEL), plan_only=True)
    assert planned.checkpoint.sha == NEWER_COMMIT
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert generate(MODEL) == before
        transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    after = generate(MODEL)
    go_offline(monkeypatch)
    assert generate(MODEL) == after != before


def test_an_offline_start_works_after_another_program_moved_the_branch(hub, monkeypatch, caplog):
    hub.files = CONFIG | {"model.safetensors": RIGHT}
    weight_of(MODEL)
    hub.commit, hub.files = "c" * 40, CONFIG | {"model.safetensors": WRONG}
    weight_of(MODEL, revision="other-branch")
    hub.commit = NEWER_COMMIT
    transformers.AutoConfig.from_pretrained(MODEL)
    go_offline(monkeypatch)
    assert weight_of(MODEL) == 1
    assert f"so commit {COMMIT} is used" in caplog.text
    with pytest.raises(StartupError, match=r"has no model\.safetensors.*download-weights"):
        weight_of(MODEL, revision=NEWER_COMMIT)


def test_a_cached_model_starts_when_the_hub_refuses_its_other_files(hub):
    hub.files = CONFIG | {"model.safetensors": RIGHT}
    weight_of(MODEL)
    hub.commit, hub.is_gated = NEWER_COMMIT, True
    assert weight_of(MODEL) == 1


def test_additional_chat_templates_are_used_and_exported(llama, publish, tmp_path):
    templates = {"chat_template.jinja": b"plain", "additional_chat_templates/tool_use.jinja": b"with tools"}
    engine_config = create_engine_config(Config.from_settings(model_id=publish(files_of(llama) | templates)))
    (exported := tmp_path / "exported").mkdir()
    save_config_and_tokenizer(exported, engine_config.checkpoint, json.loads(files_of(llama)["config.json"]))
    for each in (engine_config, create_engine_config(Config.from_settings(model_id=str(exported)))):
        files = engine_info(each).tokenizer
        assert files.chat_template == "plain"
        assert files.tool_template == "with tools"


def test_an_override_gives_the_config_that_an_edited_file_would(llama, tmp_path, monkeypatch):
    changes = {"num_hidden_layers": 1, "num_attention_heads": 8, "head_dim": None, "rope_theta": 500.0}
    shutil.copy(Path(llama, "config.json"), tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    config = Checkpoint(
        Config.from_settings(model_id=llama, config_override=json.dumps(changes))
    ).model_config
    config.name_or_path = str(tmp_path)
    assert config.to_dict() == transformers.AutoConfig.from_pretrained(tmp_path).to_dict()
    assert config.head_dim == 8


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_byte_order_mark_that_transformers_rejects_is_named_with_the_fix(llama, tmp_path, name):
    path = shutil.copytree(llama, tmp_path, dirs_exist_ok=True) / name
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes())
    with pytest.raises(StartupError, match=f"/{name} starts with a byte-order mark.*UTF-8 without a BOM"):
        generate(tmp_path)


def test_other_files_may_have_a_bom_and_windows_line_endings(llama, tmp_path):
    for name, content in files_of(llama).items():
        (tmp_path / name).write_bytes(content.replace(b"\n", b"\r\n") if name.endswith(".json") else content)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 77}', "utf-8-sig")
    (tmp_path / "chat_template.jinja").write_text("a\nb", "utf-8-sig", newline="\r\n")
    files = engine_info(create_engine_config(Config.from_settings(model_id=str(tmp_path)))).tokenizer
    assert 77 in files.eos_ids
    assert files.chat_template == "a\nb"
