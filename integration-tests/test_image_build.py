"""The Dockerfile, linted, and built with no Docker engine: by buildah, over a base that is made here."""

import contextlib
import json
import os
import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from containers import hub_cache
from harness import GPT2, SMALL_LIMITS, Server, free_port, reference

pytestmark = pytest.mark.release

ROOT = Path(__file__).parents[1]
NETWORK_PREFIXES = ("PIP_", "SSL_CERT_", "HF_HUB_", "HF_ENDPOINT")
NETWORK_SUFFIXES = ("_PROXY", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE")


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {' and '.join(missing)} on PATH")


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=3600)
    assert result.returncode == 0, (result.stdout + result.stderr)[-6000:]
    return result.stdout.strip()


def test_hadolint_finds_nothing():
    require("hadolint")
    assert run("hadolint", "--failure-threshold", "style", ROOT / "Dockerfile") == ""


def network_settings():
    """This machine's way to the registries, as variables and mounts for a container."""
    variables, mounts = [], set()
    for name, value in os.environ.items():
        is_wanted = name.startswith(NETWORK_PREFIXES) or name.upper().endswith(NETWORK_SUFFIXES)
        if is_wanted and "CACHE" not in name:
            if os.path.isabs(value) and os.path.exists(value):
                # Not at its own path, where installing ca-certificates would write.
                inside = f"/mnt/{name}"
                mounts.add(f"--volume={os.path.realpath(value)}:{inside}:ro")
                value = inside
            variables.append(f"--env={name}={value}")
    return variables, sorted(mounts)


def torch_source():
    """PyTorch's index, unless pip is given a folder that has a CPU build."""
    folder = os.environ.get("PIP_FIND_LINKS")
    has_wheel = folder and any(Path(folder).glob("torch-*+cpu-*.whl"))
    return ["--build-arg=CPU_TORCH_INDEX=file:///no-index"] if has_wheel else []


class Image:
    def __init__(self, folder):
        storage = (f"--root={folder}/storage", f"--runroot={folder}/state", "--storage-driver=vfs")
        self.buildah = ("buildah", *storage)
        variables, self.mounts = network_settings()

        system = folder / "debian"
        run("debootstrap", "--variant=minbase", "bookworm", system)
        (system / "etc/apt/apt.conf.d/90host").write_text(run("apt-config", "dump", "Acquire") + "\n")
        base = run(*self.buildah, "from", "scratch")
        run(*self.buildah, "copy", base, system, "/")
        run(*self.buildah, "config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", *variables, base)
        run(*self.buildah, "commit", "--rm", base, "localhost/base")

        # Docker's format, as OCI's has no health check.
        options = ("--format=docker", "--isolation=chroot", "--pull-never", "--target=cpu", "--tag=tgi")
        arguments = ("--build-arg=CPU_BASE=localhost/base", *torch_source())
        run(*self.buildah, "build", *options, *arguments, *self.mounts, ROOT)
        self.config = json.loads(run(*self.buildah, "inspect", "--type=image", "tgi"))["Docker"]["config"]
        self.container = run(*self.buildah, "from", "--pull-never", "tgi")

    def command(self, *words, options=()):
        return [*self.buildah, "run", "--isolation=chroot", *self.mounts, *options, self.container, *words]

    @contextlib.contextmanager
    def serve(self, volume, log_path, *flags):
        """The entrypoint. A chroot shares this machine's network, hence PORT and HOSTNAME."""
        port = free_port()
        options = (f"--volume={volume}", f"--env=PORT={port}", "--env=HOSTNAME=127.0.0.1")
        words = (*self.config["Entrypoint"], "--model-id", GPT2, *SMALL_LIMITS, *flags)
        with log_path.open("w") as log:
            process = subprocess.Popen(
                self.command(*words, options=options), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        server = Server(process, port, log_path)
        try:
            server.wait_until(server.is_ready)
            yield server
        finally:
            server.http.close()
            if process.poll() is None:
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        if child.name().startswith("text-generation"):
                            child.terminate()
            try:
                status = process.wait(60)
            finally:
                process.kill()
        assert status == 0, server.log()

    def is_healthy(self, port):
        _, *words = self.config["Healthcheck"]["Test"]
        command = self.command(*words, options=[f"--env=PORT={port}"])
        return subprocess.run(command, capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    require("buildah", "debootstrap", "apt-config")
    if os.geteuid():
        pytest.skip("debootstrap needs root")
    folder = tmp_path_factory.mktemp("image")
    try:
        yield Image(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)  # several GB


def assert_gives_transformers_tokens(server):
    stock = reference(GPT2)
    assert server.token_ids("Monday,", max_new_tokens=8) == stock.greedy(stock.tokenizer.encode("Monday,"), 8)


def test_the_cpu_image_downloads_to_its_volume_and_serves_on_the_fast_path(image, tmp_path):
    data = tmp_path / "data"
    data.mkdir()
    with image.serve(f"{data}:/data", tmp_path / "log") as server:
        assert_gives_transformers_tokens(server)
        assert "Execution: graphs" in server.log()
        assert image.is_healthy(server.port)
    assert not image.is_healthy(server.port)
    assert any(data.glob("hub/models--*/snapshots/*/model.safetensors"))
    assert any(data.glob("tgi-hpu/kernels/*.so"))
    assert any(data.glob("tgi-hpu/kernels/*.tiles"))


def test_the_cpu_image_serves_from_a_read_only_volume_in_the_forks_layout(image, tmp_path):
    reference(GPT2)  # fills the cache, which is that layout
    with image.serve(f"{hub_cache()}:/data:ro", tmp_path / "log", "--execution", "eager") as server:
        assert_gives_transformers_tokens(server)
        assert "/data/tgi-hpu cannot be written" in server.log()
        assert "Downloading" not in server.log()


def test_the_cpu_image_has_upstreams_entrypoint_and_folder_and_no_cuda(image):
    assert run(*image.command("/tgi-entrypoint.sh", "--version")).startswith("text-generation-launcher ")
    assert run(*image.command("pwd")) == "/usr/src"
    packages = run(*image.command("pip", "list", "--format=freeze")).lower().split()
    assert [name.endswith("+cpu") for name in packages if name.startswith(("torch=", "nvidia"))] == [True]
