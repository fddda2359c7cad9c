"""Whether the host's driver, and the device files that it makes, can serve this Gaudi software."""

import os
import re
import subprocess
from pathlib import Path

from tgi_server.platforms.finding import Finding

# tgi-gaudi's documented minimum. Other mixed releases may work, so they get only a warning.
_OLDEST_DRIVER = (1, 16)
_HL_SMI = ("hl-smi", "-Q", "driver_version", "-f", "csv,noheader")
_HL_SMI_SECONDS = 10
_MODULE = Path("/sys/module/habanalabs")
_DEVICE_FILES = Path("/dev/accel")
_VERSION = re.compile(r"^\s*((\d+)\.(\d+)\.\d+\S*)", re.MULTILINE)


def is_loaded() -> bool:
    return _MODULE.is_dir()


def examine(software: str | None) -> list[Finding]:
    return [judge_version(read_version(), software), judge_device_files()]


def read_version(module: Path = _MODULE) -> str | None:
    """The kernel is asked too, since a container's hl-smi may be missing, or unable to talk to the driver."""
    match = _VERSION.search(_ask_hl_smi()) or _VERSION.search(_read(module / "version"))
    return match[1] if match else None


def judge_version(driver: str | None, software: str | None) -> Finding:
    have, want = _release(driver), _release(software)
    if have is None:
        fix = "check that hl-smi works on the host, and shows the release of the Gaudi software"
        return Finding("driver", "warn", "the driver's version cannot be read", fix)
    if want is None:
        fix = "check Intel's support matrix for this build"
        return Finding("driver", "warn", f"the driver is {driver}, and the software's release unknown", fix)
    if have == want:
        return Finding("driver", "pass", f"{driver}, of the same release as the software")
    fix = "install the driver and firmware of release {}.{} on the host".format(*want)
    if have < _OLDEST_DRIVER:
        return Finding("driver", "fail", f"driver {driver} is too old for Gaudi software {software}", fix)
    detail = f"driver {driver} and Gaudi software {software} are of different releases"
    return Finding("driver", "warn", detail, f"if the card fails or hangs, {fix}")


def judge_device_files(folder: Path = _DEVICE_FILES) -> Finding:
    cards = sorted(folder.glob("accel[0-9]*"))
    if not cards:
        fix = "load the habanalabs driver on the host, and give a container --runtime=habana"
        return Finding("device files", "warn", f"{folder} shows no card", fix)
    closed = [path for path in sorted(folder.glob("accel*")) if not os.access(path, os.R_OK | os.W_OK)]
    if not closed:
        return Finding("device files", "pass", f"{len(cards)} in {folder}, open to this user")
    return Finding(
        "device files",
        "fail" if set(cards) <= set(closed) else "warn",
        f"this user cannot read and write {', '.join(map(str, closed))}",
        f"add the user to the group that `ls -l {folder}` shows (--group-add in Docker)",
    )


def _release(version: str | None) -> tuple[int, int] | None:
    match = _VERSION.search(version or "")
    return (int(match[2]), int(match[3])) if match else None


def _ask_hl_smi() -> str:
    try:
        result = subprocess.run(
            _HL_SMI, capture_output=True, timeout=_HL_SMI_SECONDS, stdin=subprocess.DEVNULL, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ""
    return result.stdout.decode(errors="replace")


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
