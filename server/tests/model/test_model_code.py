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
OWN_MODEL = {"auto_map": {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}}
OWN_TOKENIZER = {"auto_map": {"AutoTokenizer": [None, "own.OwnTokenizer"]}, "tokenizer_class": "OwnTokenizer"}


def with_code(folder, file, fields):
    save_model(folder)
    (folder / "own.py").write_text(CODE.format(mark=str(folder / "ran")))
    content = json.loads((folder / file).read_text())
    (folder / file).write_text(json.dumps(content | fields | {"trust_remote_code": True}))
    return str(folder)


@pytest.mark.parametrize(
    ("file", "fields"),
    [
        ("config.json", OWN_MODEL),
        ("config.json", OWN_MODEL | {"model_type": "own"}),
        ("tokenizer_config.json", OWN_TOKENIZER),
        ("generation_config.json", {"custom_generate": "own"}),
    ],
)
def test_a_file_cannot_ask_for_trust(tmp_path, file, fields):
    with contextlib.suppress(StartupError):
        open_engine(with_code(tmp_path, file, fields))
    assert not (tmp_path / "ran").exists()


def test_the_refusal_names_the_flag_which_then_works(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("sys.path", list(sys.path))
    folder = with_code(tmp_path, "config.json", OWN_MODEL | {"model_type": "own"})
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
