"""Chooses the device. This module imports no torch, as some settings must come before that import."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from tgi_protocol import environment
from tgi_protocol.config import Config
from tgi_server.devices.cpu import native_build
from tgi_server.devices.folders import compile_cache
from tgi_server.plan.facts import ModelFacts

if TYPE_CHECKING:
    from tgi_server.devices.base import Device


def prepare_device(config: Config) -> Callable[[ModelFacts], "Device"]:
    """Does what can be done before torch is imported. The result opens the device for a model."""
    cache = compile_cache(config)
    environment.export({"TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor")}, override=False)
    # Weights stream through the cores on every step; huge pages spare the TLB.
    environment.export({"THP_MEM_ALLOC_ENABLE": "1"}, override=False)
    # The kernels build while torch and transformers are imported.
    build = None if config.disable_custom_kernels else native_build.start(cache)

    def open_device(model: ModelFacts) -> "Device":
        from tgi_server.devices.cpu.device import CpuDevice

        return CpuDevice(config, model, build)

    return open_device
