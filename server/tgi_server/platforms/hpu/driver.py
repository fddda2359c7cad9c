"""Checks that the host's Gaudi driver and its device files can be used with the installed Gaudi software."""

import os
import re
import subprocess
from pathlib import Path

from tgi_server.platforms.finding import Finding

# This is tgi-gaudi's documented minimum. Other version mismatches may work, so they only cause a warning.
_MIN_DRIVER_RELEASE = (1, 16)
_HL_SMI = ("hl-smi", "-Q", "driver_version", "-f", "csv,noheader")
_HL_SMI_TIMEOUT_SECONDS = 10
_MODULE = Path("/sys/module/habanalabs")
_DEVICE_FILES = Path("/dev/accel")
_VERSION = re.compile(r"^\s*((\d+)\.(\d+)\.\d+\S*)", re.MULTILINE)


def is_loaded() -> bool:
    """Returns whether the habanalabs kernel module is loaded."""
    return _MODULE.is_dir()


def run_checks(software: str | None) -> list[Finding]:
    """Checks the driver's version against that of the software, and the access to the device files."""
    return [check_version(read_version(), software), check_device_files()]


def read_version(module: Path = _MODULE) -> str | None:
    """Returns the driver's version from hl-smi, or else from the kernel module.

    In a container, hl-smi may be missing or unable to reach the driver.
    """
    match = _VERSION.search(_run_hl_smi()) or _VERSION.search(_read(module / "version"))
    return match[1] if match else None


def check_version(driver: str | None, software: str | None) -> Finding:
    driver_release, software_release = _release(driver), _release(software)
    if driver_release is None:
        fix = "check that hl-smi works on the host, and shows the release of the Gaudi software"
        return Finding("driver", "warn", "the driver's version cannot be read", fix)
    if software_release is None:
        fix = "check Intel's support matrix for this build"
        return Finding("driver", "warn", f"the driver is {driver}, and the software's release unknown", fix)
    if driver_release == software_release:
        return Finding("driver", "pass", f"{driver}, of the same release as the software")
    fix = "install the driver and firmware of release {}.{} on the host".format(*software_release)
    if driver_release < _MIN_DRIVER_RELEASE:
        return Finding("driver", "fail", f"driver {driver} is too old for Gaudi software {software}", fix)
    detail = f"driver {driver} and Gaudi software {software} are of different releases"
    return Finding("driver", "warn", detail, f"if the card fails or hangs, {fix}")


def check_device_files(folder: Path = _DEVICE_FILES) -> Finding:
    """Checks that this user can open the cards. It fails only if cards exist and none can be opened."""
    cards = sorted(folder.glob("accel[0-9]*"))
    if not cards:
        fix = "load the habanalabs driver on the host, and give a container --runtime=habana"
        return Finding("device files", "warn", f"{folder} shows no card", fix)
    inaccessible = [path for path in sorted(folder.glob("accel*")) if not os.access(path, os.R_OK | os.W_OK)]
    if not inaccessible:
        return Finding("device files", "pass", f"{len(cards)} in {folder}, open to this user")
    return Finding(
        "device files",
        "fail" if set(cards) <= set(inaccessible) else "warn",
        f"this user cannot read and write {', '.join(map(str, inaccessible))}",
        f"add the user to the group that `ls -l {folder}` shows (--group-add in Docker)",
    )


def _release(version: str | None) -> tuple[int, int] | None:
    """Returns the major and minor numbers of a version."""
    match = _VERSION.search(version or "")
    return (int(match[2]), int(match[3])) if match else None


def _run_hl_smi() -> str:
    try:
        result = subprocess.run(
            _HL_SMI,
            capture_output=True,
            timeout=_HL_SMI_TIMEOUT_SECONDS,
            stdin=subprocess.DEVNULL,
            check=True,
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.decode(errors="replace")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
