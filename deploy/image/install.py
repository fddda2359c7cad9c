"""Runs `pip install` without replacing the image's torch, as Intel's bridge loads with no other build."""

import importlib.metadata
import re
import subprocess
import sys
import tempfile
from typing import NamedTuple

_PROTECTED = re.compile(r"torch|torchaudio|torchvision|habana-.*|neural-compressor.*")


class Package(NamedTuple):
    name: str
    version: str
    files: str | None  # the RECORD file, whose hashes distinguish two builds of one version


def kept_packages() -> set[Package]:
    """Returns the installed packages that must not be replaced."""
    importlib.invalidate_caches()
    found: dict[str, Package] = {}
    for distribution in importlib.metadata.distributions():
        name = re.sub(r"[-_.]+", "-", distribution.metadata["Name"] or "").lower()
        if _PROTECTED.fullmatch(name):
            # The first on the path is the one that is imported.
            found.setdefault(name, Package(name, distribution.version, distribution.read_text("RECORD")))
    return set(found.values())


def install(arguments: list[str]) -> None:
    before = kept_packages()
    if not any(package.name == "torch" for package in before):
        sys.exit(f"{sys.executable} has no torch, and pip would fetch a CUDA build: check the base image.")
    pins = sorted(f"{package.name}=={package.version}" for package in before)
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins, sep="\n", file=constraints, flush=True)
        pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--constraint", constraints.name]
        if subprocess.run([*pip, *arguments]).returncode:
            sys.exit(f"pip failed. It had to keep {', '.join(pins)}; if they conflict, use a newer base.")
    if replaced := sorted(package.name for package in before - kept_packages()):
        sys.exit(f"The install replaced the image's {', '.join(replaced)}.")


if __name__ == "__main__":
    install(sys.argv[1:])
