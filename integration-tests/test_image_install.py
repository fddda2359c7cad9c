"""The image's install step, with the real pip and tiny wheels that stand in for torch."""

import os
import subprocess
import venv
import zipfile
from importlib.metadata import distribution

import pytest

from dockerfile import ROOT

INTELS = "2.11.0a0+git1a2b3c4"


def package_files(name, version, requirement=None):
    info = f"{name}-{version}.dist-info"
    metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
    files = {
        f"{info}/METADATA": metadata + (f"Requires-Dist: {requirement}\n" if requirement else ""),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    return files | {f"{info}/RECORD": "".join(f"{path},,\n" for path in [*files, f"{info}/RECORD"])}


class Base:
    """A Python with Intel's torch, and an index that offers a newer one."""

    def __init__(self, folder):
        self._folder = folder
        venv.create(folder / "venv", symlinks=True)
        [self.packages] = folder.glob("venv/lib/*/site-packages")
        # Importing pip would turn off setuptools' distutils, and so break torch.compile in this process.
        (self.packages / "pip").symlink_to(distribution("pip").locate_file("pip"))
        self.offer("torch", "2.13.0")

    def preinstall(self, name, version):
        for path, text in package_files(name, version).items():
            (self.packages / path).parent.mkdir(exist_ok=True)
            (self.packages / path).write_text(text)

    def offer(self, name, version, requirement=None):
        with zipfile.ZipFile(self._folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
            for path, text in package_files(name, version, requirement).items():
                wheel.writestr(path, text)

    def install(self, *arguments):
        script = [self._folder / "venv/bin/python", ROOT / "deploy/image/install.py"]
        env = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
        env |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(self._folder)}
        return subprocess.run([*script, *arguments], env=env, capture_output=True, text=True)

    def installed(self):
        return sorted(path.stem for path in self.packages.glob("*.dist-info"))


@pytest.fixture
def base(tmp_path):
    return Base(tmp_path)


def test_intels_torch_stays_even_when_an_upgrade_is_asked_for(base):
    base.preinstall("torch", INTELS)
    base.offer("app", "1", "torch>=2.11.0.dev0")
    result = base.install("--upgrade", "--upgrade-strategy=eager", "app")
    assert result.returncode == 0, result.stderr
    assert base.installed() == ["app-1", f"torch-{INTELS}"], result.stderr


def test_a_dependency_that_needs_another_torch_fails_the_build(base):
    base.preinstall("torch", INTELS)
    base.offer("app", "1", "torch>=2.12")
    result = base.install("app")
    assert result.returncode == 1
    assert base.installed() == [f"torch-{INTELS}"]
    assert f"It had to keep torch=={INTELS}" in result.stderr


def test_another_build_of_the_same_version_fails_the_build(base):
    base.preinstall("torch", "2.13.0")
    result = base.install("--force-reinstall", "torch")
    assert result.returncode == 1
    assert "replaced the image's torch" in result.stderr


def test_a_base_without_torch_fails_before_pip_fetches_one(base):
    result = base.install("torch")
    assert result.returncode == 1
    assert "has no torch" in result.stderr
    assert base.installed() == []
