"""Whatever a model's files say, its code runs only with --trust-remote-code."""

import contextlib
import json
import sys

import pytest

from small_models import open_engine, save_model
from tgi_server.config.config import Config
from tgi_server.model.building import build_model
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.protocol.errors import StartupError

CODE = """
import pathlib, transformers
pathlib.Path({mark!r}).touch()
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
class OwnTokenizer(transformers.PreTrainedTokenizerFast):
    pass
"""
CUSTOM_MODEL = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
CUSTOM_TOKENIZER = {
    "auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]},
    "tokenizer_class": "OwnTokenizer",
}


def save_model_with_code(folder, file, fields):
    save_model(folder)
    (folder / "own.py").write_text(CODE.format(mark=str(folder / "ran")))
    content = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(content | fields | {"trust_remote_code": True}))
    return str(folder)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", CUSTOM_MODEL),
        ("config.json", CUSTOM_MODEL | {"model_type": "own"}),
        ("tokenizer_config.json", CUSTOM_TOKENIZER),
        ("generation_config.json", {"custom_generate": "own"}),
    ],
)
def test_a_model_file_cannot_turn_on_trust_remote_code(tmp_path, file, fields):
    with contextlib.suppress(StartupError):
        open_engine(save_model_with_code(tmp_path, file, fields))
    assert not (tmp_path / "ran").exists()


def test_the_refusal_names_trust_remote_code_and_that_flag_works(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    folder = save_model_with_code(tmp_path, "config.json", CUSTOM_MODEL | {"model_type": "own"})
    with pytest.raises(StartupError, match="--trust-remote-code"):
        open_engine(folder)
    open_engine(folder, trust_remote_code=True)
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(("kind", "kernel"), [("attn", "acme/kernel"), ("experts", "sonicmoe")])
@pytest.mark.parametrize("key", ["{}_implementation", "_{}_implementation", "_{}_implementation_internal"])
def test_a_config_cannot_name_a_kernel_to_fetch(tmp_path, kind, kernel, key):
    """transformers would download such a repository, and import it."""
    save_model(tmp_path, "mixtral", num_local_experts=2)
    content = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(content | {key.format(kind): kernel}))
    model = build_model(
        Checkpoint(Config.from_settings(model_id=str(tmp_path))).model_config, trust_remote_code=False
    )
    assert getattr(model.config, f"_{kind}_implementation", None) != kernel
