"""What the harness asks of a Docker engine, through the real SDK."""

import os
import signal
import tempfile

import docker
import pytest
from huggingface_hub import constants

import dockerfile
import gaudi
from harness import GPT2, launch, run_command
from mock_engine import STDERR, STDOUT, MockEngine


@pytest.fixture
def cache(tmp_path):
    return tmp_path.resolve() / "hub"


@pytest.fixture
def engine(cache, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("DOCKER_", "HABANA_", "HF_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    images = {f"tgi-hpu:{target}": dockerfile.variables(target) for target in ("gaudi", "cpu")}
    # Not tmp_path, which can be too long for a socket.
    with tempfile.TemporaryDirectory() as folder, MockEngine(f"{folder}/engine", images) as engine:
        monkeypatch.setenv("DOCKER_HOST", f"unix://{folder}/engine")
        monkeypatch.setenv("DOCKER_CONFIG", folder)
        monkeypatch.setenv("DOCKER_IMAGE", "tgi-hpu:gaudi")
        yield engine


def test_the_gaudi_image_gets_the_runtime_the_variables_and_the_cache(engine, cache, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setenv("HF_HOME", "/not/in/the/container")
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    with launch(GPT2, "--max-total-tokens", "256", env={"ENABLE_HPU_GRAPH": "true"}) as server:
        assert server.log() == STDOUT + STDERR
    [container] = engine.containers
    request, host = container.request, container.request["HostConfig"]
    assert request["Image"] == "tgi-hpu:gaudi"
    assert request.get("Entrypoint") is None
    assert request["Cmd"] == ["--model-id", GPT2, "--max-total-tokens", "256"]
    assert sorted(request["Env"]) == [
        "ENABLE_HPU_GRAPH=true",
        "HABANA_VISIBLE_DEVICES=all",
        "HF_TOKEN=made-up",
        "OMPI_MCA_btl_vader_single_copy_mechanism=none",
    ]
    assert host["Runtime"] == "habana"
    assert host["CapAdd"] == ["SYS_NICE"]
    assert host["IpcMode"] == "host"
    assert host["Binds"] == [f"{cache}:/data/hub:rw", f"{cache}:{cache}:ro"]
    assert host["PortBindings"] == {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": str(server.port)}]}
    assert container.signals == [signal.SIGTERM]
    assert container.is_removed is True


def test_the_cards_can_be_chosen(engine, monkeypatch):
    monkeypatch.setenv("HABANA_VISIBLE_DEVICES", "2,3")
    with launch(GPT2):
        assert "HABANA_VISIBLE_DEVICES=2,3" in engine.containers[0].request["Env"]


def test_the_cpu_image_gets_no_privileges(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_IMAGE", "tgi-hpu:cpu")
    with launch(GPT2):
        [container] = engine.containers
    assert not {"Runtime", "CapAdd", "IpcMode"} & container.request["HostConfig"].keys()
    assert not container.request.get("Env")


def test_local_paths_are_mounted_in_place_and_only_scratch_is_writable(engine, tmp_path):
    model, traces = tmp_path / "model", tmp_path / "traces"
    model.mkdir()
    traces.mkdir()
    env = {"PROF_PATH": traces / "not-yet-made", "QUANT_CONFIG": __file__, "TMPDIR": tempfile.gettempdir()}
    with launch(model, env=env):
        _, _, *mounts = engine.containers[0].request["HostConfig"]["Binds"]
    assert mounts[:2] == [f"{model}:{model}:rw", f"{traces}:{traces}:rw"]
    # A checkout may itself lie in the scratch folder.
    here = os.path.dirname(__file__)
    assert mounts[2:] in ([f"{__file__}:{__file__}:ro"], [f"{here}:{here}:rw"])


def test_a_command_replaces_the_entrypoint_and_gives_its_status_and_streams(engine):
    engine.exit_status = 2
    result = run_command("text-generation-server", "plan", "--model-id", GPT2)
    assert result.returncode == 2
    assert result.stdout == STDOUT
    assert result.stderr == STDERR
    [container] = engine.containers
    assert container.request["Entrypoint"] == ["text-generation-server"]
    assert container.request["Cmd"] == ["plan", "--model-id", GPT2]
    assert container.is_removed is True


def test_a_container_that_dies_fails_with_its_log_and_is_removed(engine):
    engine.exit_status = 2
    with pytest.raises(AssertionError, match=STDERR.strip()), launch(GPT2):
        pass
    assert engine.containers[0].is_removed


def test_a_missing_image_is_not_pulled(engine, monkeypatch):
    monkeypatch.setenv("DOCKER_IMAGE", "mistyped")
    with pytest.raises(docker.errors.ImageNotFound), launch(GPT2):
        pass
    assert engine.containers == []


def test_what_needs_local_processes_is_skipped(engine, tmp_path):
    for options in ({"env": gaudi.environment()}, {"env": {"CXX": "clang++"}}, {"scripts": tmp_path}):
        with pytest.raises(pytest.skip.Exception), launch(GPT2, **options):
            pass
    assert engine.containers == []
    with pytest.raises(pytest.skip.Exception), launch(GPT2) as server:
        assert server.process.pid
    assert engine.containers[0].is_removed
