"""The device-specific checks of the `doctor` command. Importing this module does not import torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tgi_server.config.config import Config
from tgi_server.config.paths import compile_cache
from tgi_server.platforms.cpu import native_build
from tgi_server.platforms.finding import Finding
from tgi_server.platforms.hpu import bridge, driver
from tgi_server.utils.memory import format_bytes

if TYPE_CHECKING:
    from tgi_server.platforms.interface import Device


def check_before_open(config: Config) -> Iterator[Finding]:
    """Checks the Gaudi software and driver, which is possible even if the card cannot be opened."""
    if not _expects_gaudi(config):
        return
    version = bridge.software_version()
    if bridge.is_installed():
        yield Finding("Gaudi software", "pass", version or "installed, version unknown")
    else:
        yield Finding("Gaudi software", "fail", "habana_frameworks is missing", "run in the Gaudi image")
    yield from driver.run_checks(version)


def check_after_open(config: Config, device: "Device") -> Iterator[Finding]:
    """Reports the device that was opened, and fails if a Gaudi card was expected but is not in use."""
    spec = device.spec
    detail = f"{device.hardware()}; {format_bytes(spec.available_bytes)} free; execution {spec.execution}"
    if _expects_gaudi(config) and spec.name != "hpu":
        reason = bridge.load(config, compile_cache(config))
        detail = f"{spec.name}, because no Gaudi card can be used: {reason}"
        yield Finding("device", "fail", detail, f"to run without the card, pass --device {spec.name}")
    else:
        yield Finding("device", "pass", f"{spec.name}: {detail}")
    if spec.name == "cpu":
        yield _check_cpu_compiler(config)


def can_fall_back(device: "Device") -> bool:
    """Returns whether unsupported operators fall back to the CPU. On other devices they raise an error."""
    return device.spec.name == "hpu"


def _expects_gaudi(config: Config) -> bool:
    return config.platform.device == "hpu" or (
        config.platform.device == "auto" and (bridge.is_installed() or driver.is_loaded())
    )


def _check_cpu_compiler(config: Config) -> Finding:
    try:
        if not config.platform.disable_custom_kernels:
            native_build.build(compile_cache(config))
    except native_build.BuildError as error:
        return Finding("compiler", "warn", str(error), "for full speed, install g++ with OpenMP")
    return Finding("compiler", "pass", native_build.find_compiler() or "none is needed")
