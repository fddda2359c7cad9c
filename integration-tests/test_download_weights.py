import json

import pytest

from harness import local_only, run_command
from loopback_hub import loopback_hub

pytestmark = local_only

MODEL = "acme/small"
CONFIG = {"config.json": b'{"model_type": "gpt2"}'}
SAFE, PICKLED = {"model.safetensors": b"s" * 2**21}, {"pytorch_model.bin": b"p" * 2**20}


def download(hub, home, *flags, **variables):
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(home), "HF_HUB_CACHE": str(home / "hub"), **variables}
    return run_command("text-generation-server", "download-weights", MODEL, *flags, env=env)


def test_it_fetches_one_format_with_progress_a_token_and_a_revision_and_then_works_offline(tmp_path):
    with loopback_hub(MODEL, "a" * 40, CONFIG | SAFE | PICKLED) as hub:
        flags = ("--revision", "v2", "--json-output")
        first = download(hub, tmp_path, *flags, HF_API_TOKEN="hf_mine", HF_TOKEN="hf_other", NUM_SHARD="8")
        assert first.returncode == 0, first.stdout + first.stderr
        messages = [json.loads(line)["text"] for line in first.stdout.splitlines()]
        assert any(message.startswith("Downloaded 1 of 1 files, 2") for message in messages)
        assert hub.downloads == [*CONFIG, *SAFE]
        assert any(path.endswith("/revision/v2") for path, _ in hub.requests)
        assert {headers["authorization"] for _, headers in hub.requests} == {"Bearer hf_mine"}
        assert not any("torch" in headers["user-agent"] for _, headers in hub.requests)  # as telemetry has it
        assert "hf_mine" not in first.stdout + first.stderr

        hub.requests.clear()
        assert download(hub, tmp_path, *flags, HF_HUB_OFFLINE="1").returncode == 0
        assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "status", "line"),
    [(PICKLED, 0, "The weights of acme/small, 1"), ({}, 2, "has no model.safetensors or pytorch_model.bin")],
)
def test_a_model_without_safetensors(tmp_path, files, status, line):
    with loopback_hub(MODEL, "a" * 40, CONFIG | files) as hub:
        run = download(hub, tmp_path)
    assert run.returncode == status, run.stdout + run.stderr
    assert line in run.stdout, run.stdout + run.stderr


@pytest.mark.parametrize(
    ("base", "variables"),
    [
        ("/workspace/on-the-trainers-machine", {}),
        (None, {}),
        ("acme/base", {"REVISION": "of-the-base"}),
    ],
)
def test_an_adapter_of_tgis_launcher_downloads_whatever_base_it_names(tmp_path, base, variables):
    config = json.dumps({"base_model_name_or_path": base}).encode()
    files = {"adapter_config.json": config, "adapter_model.safetensors": b"a"}
    with loopback_hub(MODEL, "a" * 40, files) as hub:
        hub.others, hub.unknown_revisions = {"acme/base": CONFIG | SAFE}, {"of-the-base"}
        flags = ("--extension", ".safetensors", "--logger-level", "INFO", "--json-output")
        run = download(hub, tmp_path, *flags, **variables)
        assert run.returncode == 0, run.stdout + run.stderr
        assert hub.downloads == list(files), run.stdout + run.stderr
        if base is None:
            assert download(hub, tmp_path, *flags, "--merge-lora").returncode == 2


def test_an_adapter_brings_its_base_for_an_offline_launch(tmp_path):
    files = {"adapter_config.json": b'{"base_model_name_or_path": "acme/base"}', "adapter_model.bin": b"a"}
    with loopback_hub(MODEL, "a" * 40, files) as hub:
        hub.others = {"acme/base": CONFIG | SAFE}
        assert download(hub, tmp_path).returncode == 0
        assert hub.downloads == [*files, *CONFIG, *SAFE]
