"""The checks of doctor that depend on the device. Like `choice`, this imports no torch."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tgi_server.config.compile_cache import compile_cache
from tgi_server.config.config import Config
from tgi_server.platforms.cpu import native_build
from tgi_server.platforms.finding import Finding
from tgi_server.platforms.hpu import bridge, driver
from tgi_server.utils.sizes import format_bytes

if TYPE_CHECKING:
    from tgi_server.platforms.interface import Device


def before_opening(config: Config) -> Iterator[Finding]:
    """What can be learnt even of a card that will not open."""
    if not _expects_gaudi(config):
        return
    version = bridge.software_version()
    if bridge.is_installed():
        yield Finding("Gaudi software", "pass", version or "installed, of an unknown release")
    else:
        yield Finding("Gaudi software", "fail", "habana_frameworks is missing", "run in the Gaudi image")
    yield from driver.examine(version)


def after_opening(config: Config, device: "Device") -> Iterator[Finding]:
    spec = device.spec
    detail = f"{device.hardware()}; {format_bytes(spec.available_bytes)} free; execution {spec.execution}"
    if _expects_gaudi(config) and spec.name != "hpu":
        obstacle = bridge.load(config, compile_cache(config))
        detail = f"{spec.name}, because no Gaudi card can be used: {obstacle}"
        yield Finding("device", "fail", detail, f"to do without the card, give --device {spec.name}")
    else:
        yield Finding("device", "pass", f"{spec.name}: {detail}")
    if spec.name == "cpu":
        yield _cpu_compiler(config)


def can_fall_back(device: "Device") -> bool:
    """Elsewhere, an operator that the device lacks is an error, and there is nothing to count."""
    return device.spec.name == "hpu"


def _expects_gaudi(config: Config) -> bool:
    return config.platform.device == "hpu" or (
        config.platform.device == "auto" and (bridge.is_installed() or driver.is_loaded())
    )


def _cpu_compiler(config: Config) -> Finding:
    try:
        if not config.platform.disable_custom_kernels:
            native_build.build(compile_cache(config))
    except native_build.BuildError as error:
        return Finding("compiler", "warn", str(error), "for full speed, install g++ with OpenMP")
    return Finding("compiler", "pass", native_build.find_compiler() or "none is needed")
