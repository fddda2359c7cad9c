"""A cache volume is used in whichever layout it has, and need not be writable."""

import os

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from loopback_hub import blob_name, loopback_hub, use_hub
from tgi_server.config.config import Config
from tgi_server.config.paths import compile_cache
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.files.hub_cache import find_hub_cache

MODEL = "acme/small"
COMMIT, OLDER_COMMIT = "a" * 40, "b" * 40
CONFIG = {"config.json": b'{"model_type": "gpt2"}'}
FILES = CONFIG | {"model.safetensors": save({"weight": torch.arange(3)})}
GAUDI_LAYOUT, TGI_LAYOUT = "", "hub"


def fill_cache(cache, files, commit=COMMIT, ref="main"):
    model = cache / "models--acme--small"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (model / folder).mkdir(parents=True, exist_ok=True)
    (model / "refs" / ref).write_text(commit)
    for name, content in files.items():
        (model / "blobs" / blob_name(content)).write_bytes(content)
        (model / "snapshots" / commit / name).symlink_to(f"../../blobs/{blob_name(content)}")


@pytest.fixture
def downloads(monkeypatch, data):
    """Serves the model from a Hub on loopback, and yields the list of files that are downloaded from it."""
    with loopback_hub(MODEL, COMMIT, FILES) as hub:
        use_hub(monkeypatch, hub, data / "hub")
        yield hub.downloads


@pytest.fixture
def data(tmp_path, monkeypatch):
    """A volume that is used as HF_HOME."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


def open_model(**settings):
    """Opens the model, and returns the cache that it came from."""
    checkpoint = Checkpoint(Config.from_settings(model_id=MODEL, **settings))
    assert checkpoint.weights().read("weight").tolist() == [0, 1, 2]
    return checkpoint.folder.parents[2]


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("layout", [GAUDI_LAYOUT, TGI_LAYOUT])
@pytest.mark.parametrize("cache_is_configured", [False, True])
def test_either_layout_serves_with_no_download(
    data, downloads, monkeypatch, layout, offline, cache_is_configured
):
    fill_cache(data / layout, FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert open_model(huggingface_hub_cache=str(data) if cache_is_configured else None) == data / layout
    assert downloads == []
    assert len(list(data.rglob("models--acme--small/snapshots"))) == 1


def test_a_new_model_goes_to_the_configured_cache(data, downloads):
    assert open_model() == data / TGI_LAYOUT
    assert downloads == list(FILES)


def test_the_cache_with_weights_is_preferred_to_one_without(data, downloads):
    fill_cache(data / TGI_LAYOUT, CONFIG)
    fill_cache(data / GAUDI_LAYOUT, FILES)
    assert open_model() == data / GAUDI_LAYOUT
    assert downloads == []


def test_a_newer_commit_reuses_the_weights_of_the_older(data, downloads):
    fill_cache(data / GAUDI_LAYOUT, FILES, OLDER_COMMIT)
    assert open_model(revision=COMMIT) == data / GAUDI_LAYOUT
    assert downloads == []


@pytest.mark.parametrize(
    ("revision", "layout"), [(None, TGI_LAYOUT), ("v1", GAUDI_LAYOUT), (OLDER_COMMIT, GAUDI_LAYOUT)]
)
def test_the_cache_that_has_the_revision_wins(data, revision, layout):
    fill_cache(data / TGI_LAYOUT, FILES)
    fill_cache(data / GAUDI_LAYOUT, FILES, OLDER_COMMIT, ref="v1")
    assert find_hub_cache(Config.from_settings(model_id=MODEL, revision=revision)).folder == data / layout


def test_a_read_only_volume_serves_the_commit_that_it_has(data, downloads, monkeypatch):
    fill_cache(data / GAUDI_LAYOUT, FILES, OLDER_COMMIT)
    before = set(data.rglob("*"))
    # Permission bits do not stop root, and a test cannot mount a read-only volume.
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    assert open_model() == data / GAUDI_LAYOUT
    assert downloads == []
    assert set(data.rglob("*")) == before


def test_a_compile_cache_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "data").touch()
    folder = compile_cache(
        Config.from_settings(model_id=MODEL, compile_cache=str(tmp_path / "data" / "tgi-hpu"))
    )
    assert folder.parent == tmp_path
    assert folder.is_dir()
    assert "each start compiles anew" in caplog.text
