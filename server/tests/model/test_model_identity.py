import json
import shutil

import pytest
import safetensors.torch

from small_models import open_with_adapters, save_model


def identity_of(folder, **settings):
    engine, _ = open_with_adapters(str(folder), **{"dtype": "float32"} | settings)
    return engine.executor.model_identity()


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_model(tmp_path_factory.mktemp("model"))
    return folder, identity_of(folder)


def change_one_weight(folder):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"][7, 7] += 1
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_copy_with_other_limits_and_a_readme_is_the_same_model(original, tmp_path):
    folder = shutil.copytree(original[0], tmp_path / "copy", copy_function=shutil.copyfile)
    (folder / "README.md").write_text("A model.")
    assert identity_of(folder, max_total_tokens=64) == original[1]
    assert original[1].changes_since(original[1]) is None


@pytest.mark.parametrize(
    ("edit", "settings", "change"),
    [
        (change_one_weight, {}, "the weights have changed"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ messages }}"), {}, "chat template"),
        (None, {"config_override": json.dumps({"rms_norm_eps": 0.1})}, "config.json, or a setting"),
        (None, {"dtype": "bfloat16"}, "--dtype was float32 and is bfloat16"),
        (None, {"quantize": "int8"}, "--quantize was unset and is int8"),
    ],
)
def test_each_change_is_named(original, tmp_path, edit, settings, change):
    folder = shutil.copytree(original[0], tmp_path / "copy")
    if edit:
        edit(folder)
    [found] = identity_of(folder, **settings).changes_since(original[1]).split("; ")
    assert change in found
