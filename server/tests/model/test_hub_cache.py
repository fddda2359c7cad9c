"""A volume is used in the layout that it has, and need not be writable."""

import os

import pytest
import torch
from huggingface_hub import constants
from safetensors.torch import save

from loopback_hub import blob_name, loopback_hub, use_hub
from tgi_server.config.compile_cache import compile_cache
from tgi_server.config.config import Config
from tgi_server.model.checkpoint import Checkpoint
from tgi_server.model.files.hub_cache import find_hub_cache

MODEL = "acme/small"
COMMIT, OLDER_COMMIT = "a" * 40, "b" * 40
CONFIG = {"config.json": b'{"model_type": "gpt2"}'}
FILES = CONFIG | {"model.safetensors": save({"weight": torch.arange(3)})}
FORK, UPSTREAM = "", "hub"


def store(cache, files, commit=COMMIT, ref="main"):
    model = cache / "models--acme--small"
    for folder in ("blobs", "refs", f"snapshots/{commit}"):
        (model / folder).mkdir(parents=True, exist_ok=True)
    (model / "refs" / ref).write_text(commit)
    for name, content in files.items():
        (model / "blobs" / blob_name(content)).write_bytes(content)
        (model / "snapshots" / commit / name).symlink_to(f"../../blobs/{blob_name(content)}")


@pytest.fixture
def downloads(monkeypatch, data):
    """The files fetched from a Hub on loopback."""
    with loopback_hub(MODEL, COMMIT, FILES) as hub:
        use_hub(monkeypatch, hub, data / "hub")
        yield hub.downloads


@pytest.fixture
def data(tmp_path, monkeypatch):
    """The volume, as HF_HOME."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path


def open_model(**settings):
    checkpoint = Checkpoint(Config.from_settings(model_id=MODEL, **settings))
    assert checkpoint.weights().read("weight").tolist() == [0, 1, 2]
    return checkpoint.folder.parents[2]


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.parametrize("layout", [FORK, UPSTREAM])
@pytest.mark.parametrize("names_the_cache", [False, True])
def test_either_layout_serves_with_no_download(
    data, downloads, monkeypatch, layout, offline, names_the_cache
):
    store(data / layout, FILES)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    assert open_model(huggingface_hub_cache=str(data) if names_the_cache else None) == data / layout
    assert downloads == []
    assert len(list(data.rglob("models--acme--small/snapshots"))) == 1


def test_a_new_model_goes_to_the_configured_cache(data, downloads):
    assert open_model() == data / UPSTREAM
    assert downloads == list(FILES)


def test_weights_outrank_a_snapshot_that_has_none(data, downloads):
    store(data / UPSTREAM, CONFIG)
    store(data / FORK, FILES)
    assert (open_model(), downloads) == (data / FORK, [])


def test_a_newer_commit_reuses_the_weights_of_the_older(data, downloads):
    store(data / FORK, FILES, OLDER_COMMIT)
    assert (open_model(revision=COMMIT), downloads) == (data / FORK, [])


@pytest.mark.parametrize(("revision", "layout"), [(None, UPSTREAM), ("v1", FORK), (OLDER_COMMIT, FORK)])
def test_the_cache_that_has_the_revision_wins(data, revision, layout):
    store(data / UPSTREAM, FILES)
    store(data / FORK, FILES, OLDER_COMMIT, ref="v1")
    assert find_hub_cache(Config.from_settings(model_id=MODEL, revision=revision)).folder == data / layout


def test_a_read_only_volume_serves_the_commit_that_it_has(data, downloads, monkeypatch):
    store(data / FORK, FILES, OLDER_COMMIT)
    before = set(data.rglob("*"))
    # Permission bits do not hold root back, and a test cannot mount.
    access = os.access
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK and access(path, mode))
    assert (open_model(), downloads, set(data.rglob("*"))) == (data / FORK, [], before)


def test_a_compile_cache_that_cannot_be_written_is_a_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "data").touch()
    folder = compile_cache(
        Config.from_settings(model_id=MODEL, compile_cache=str(tmp_path / "data" / "tgi-hpu"))
    )
    assert (folder.parent, folder.is_dir()) == (tmp_path, True)
    assert "each start compiles anew" in caplog.text
