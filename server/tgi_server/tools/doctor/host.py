"""The checks that need neither a device nor torch."""

import importlib.metadata
import os
import platform
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

from huggingface_hub import constants as hub_constants
from packaging.requirements import Requirement

from tgi_server.config.config import Config
from tgi_server.config.paths import configured_cache
from tgi_server.platforms.finding import Finding
from tgi_server.utils.memory import format_bytes
from tgi_server.utils.version import VERSION


def examine_host(config: Config) -> Iterator[Finding]:
    yield judge_versions(_requirements())
    yield judge_folder(
        "compile cache",
        configured_cache(config),
        "so each start compiles anew",
        "name a writable folder in --compile-cache",
    )
    yield judge_folder(
        "Hub cache",
        Path(config.model.huggingface_hub_cache or hub_constants.HF_HUB_CACHE),
        "so no model can be downloaded",
        "mount it writable, or name another folder in --huggingface-hub-cache",
    )


def versions() -> dict[str, str | None]:
    packages = {requirement.name: _installed(requirement.name) for requirement in _requirements()}
    return {"tgi-hpu": VERSION, "python": platform.python_version(), "system": platform.platform()} | packages


def judge_versions(requirements: Iterable[Requirement]) -> Finding:
    unmet = {}
    for requirement in requirements:
        version = _installed(requirement.name)
        if version is None or not requirement.specifier.contains(version, prereleases=True):
            unmet[str(requirement)] = f"{requirement.name} is {version or 'missing'}"
    if unmet:
        return Finding("versions", "fail", ", ".join(unmet.values()), f"install {' and '.join(unmet)}")
    libraries = ", ".join(f"{name} {_installed(name)}" for name in ("torch", "transformers"))
    return Finding("versions", "pass", f"tgi-hpu {VERSION}, Python {platform.python_version()}, {libraries}")


def judge_folder(check: str, folder: Path, consequence: str, fix: str) -> Finding:
    """A missing folder is made on first use, so it is judged by the nearest one that is there."""
    folder = folder.expanduser().absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding(check, "warn", f"{folder} cannot be written, {consequence}", fix)
    return Finding(check, "pass", f"{folder}, with {format_bytes(shutil.disk_usage(nearest).free)} free")


def _requirements() -> list[Requirement]:
    declared = map(Requirement, importlib.metadata.requires("tgi-hpu") or ())
    return [each for each in declared if each.marker is None or each.marker.evaluate({"extra": ""})]


def _installed(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
