"""Chooses the device. This module imports no torch, as some variables must be set before that import."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import asdict, replace

from tgi_server.config import environment
from tgi_server.config.compatibility import check_compatibility
from tgi_server.config.config import Config
from tgi_server.config.parallel import SINGLE_RANK, RankInfo, visible_cards
from tgi_server.config.paths import compile_cache, compiled_folder
from tgi_server.planner.specs import ModelSpec
from tgi_server.platforms import rank_binding
from tgi_server.platforms.cpu import native_build
from tgi_server.platforms.cuda.spec import cuda_spec
from tgi_server.platforms.hpu import bridge
from tgi_server.platforms.hpu.fp8 import selection as fp8
from tgi_server.platforms.hpu.spec import hpu_spec
from tgi_server.platforms.xla import setup as xla
from tgi_server.protocol.errors import StartupError

if TYPE_CHECKING:
    from tgi_server.platforms.interface import Device

logger = logging.getLogger(__name__)

_AS_ASKED = "as --device asks"
_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_NO_AUTOLOAD = {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # keeps torch from importing Gaudi's software


class DeviceOpener(NamedTuple):
    """The chosen device. Calling this opens the device for a model."""

    name: str
    reason: str  # why it was chosen, for the plan's report
    create: Callable[[ModelSpec], "Device"]

    def __call__(self, model: ModelSpec) -> "Device":
        device = self.create(model)
        device.spec = replace(device.spec, choice_reason=self.reason)
        return device


def likely_device(config: Config, preferred: str) -> str:
    """Guesses which device --device auto will find, without loading any device's software."""
    if config.platform.device != "auto":
        return config.platform.device
    if preferred == "xla" and xla.is_installed():
        return preferred
    if bridge.is_installed() and visible_cards(config, "hpu"):
        return "hpu"
    return "cuda" if preferred == "cuda" and visible_cards(config, "cuda") else "cpu"


def planned_device(config: Config, plan_only: bool) -> str | None:
    """Returns the kind of card that `plan --device-memory` stands for, or None if a real device is used."""
    if not plan_only or config.platform.device_memory is None:
        return None
    return {"auto": "hpu", "hpu": "hpu", "cuda": "cuda"}.get(config.platform.device)


def prepare_device(
    config: Config, plan_only: bool = False, rank_info: RankInfo = SINGLE_RANK
) -> DeviceOpener:
    """Sets the environment, imports torch and finds the device. Refuses the features that it lacks."""
    name = planned_device(config, plan_only)
    check_compatibility(config, name or config.platform.device)  # before any device's software loads
    if name is not None:
        environment.export(_NO_AUTOLOAD)
        opener = DeviceOpener(
            name, "on paper, as --device-memory is given", partial(_open_planned, config, name)
        )
    else:
        opener = _find_device(config, plan_only, rank_info)
    check_compatibility(config, opener.name)
    return opener


def _find_device(config: Config, plan_only: bool, rank_info: RankInfo) -> DeviceOpener:
    # By default an idle OpenMP thread spins for milliseconds. That outlasts any gap within a step, and
    # once another process wants a core, it starves the very thread that it waits for.
    environment.export({"GOMP_SPINCOUNT": "5000"}, override=False)
    rank_binding.divide_cpu_threads(rank_info, config)
    platform, cache = config.platform, compile_cache(config)
    if (
        platform.compile_cache
        or platform.rebuild_compile_cache
        or _INDUCTOR_CACHE not in environment.variables()
    ):
        environment.export({_INDUCTOR_CACHE: str(compiled_folder(config, cache / "inductor"))})

    if platform.device in ("auto", "hpu") and (gaudi := _find_gaudi(config, cache, plan_only, rank_info)):
        return gaudi
    environment.export(_NO_AUTOLOAD)
    for name, value in asdict(config.gaudi).items():
        if value is not None:
            logger.info("%s has no effect: it is for Gaudi.", name.upper())
    if platform.device == "xla":
        return _find_xla(config, cache)
    return _find_gpu_or_cpu(config, cache, rank_info)


def _find_gaudi(config: Config, cache: Path, plan_only: bool, rank_info: RankInfo) -> DeviceOpener | None:
    is_required = config.platform.device == "hpu"
    if bridge.is_installed():
        rank_binding.choose_gaudi(rank_info, config)
    obstacle = bridge.load(config, cache)
    if obstacle is None:
        return DeviceOpener(
            "hpu", _AS_ASKED if is_required else "a Gaudi card is present", partial(_open_hpu, config)
        )
    if is_required:
        fix = "give --device-memory 96GiB" if plan_only else "give --device cpu"
        raise StartupError(f"No Gaudi card can be used: {obstacle}. To do without one, {fix}.")
    if bridge.is_installed():
        logger.warning("No Gaudi card can be used: %s.", obstacle)
    return None


def _find_xla(config: Config, cache: Path) -> DeviceOpener:
    xla.load(config, cache)
    from tgi_server.platforms.xla.device import XlaDevice

    return DeviceOpener("xla", _AS_ASKED, partial(XlaDevice, config))


def _find_gpu_or_cpu(config: Config, cache: Path, rank_info: RankInfo) -> DeviceOpener:
    wanted = config.platform.device
    # Weights stream through the cores on every step; huge pages spare the TLB.
    environment.export({"THP_MEM_ALLOC_ENABLE": "1"}, override=False)
    # The kernels build while torch and transformers are imported.
    wants_kernels = wanted != "cuda" and not config.platform.disable_custom_kernels
    build = native_build.start(cache) if wants_kernels else None
    import torch

    # CUDA reads CUDA_VISIBLE_DEVICES at the first call that asks for a GPU, so this must come before it.
    if wanted != "cpu" and torch.version.cuda:
        rank_binding.choose_gpu(rank_info, config)
    if wanted != "cpu" and torch.cuda.is_available():
        from tgi_server.platforms.cuda.device import CudaDevice

        return DeviceOpener(
            "cuda", _AS_ASKED if wanted == "cuda" else "a GPU is present", partial(CudaDevice, config)
        )
    if wanted == "cuda":
        cause = "it finds no GPU" if torch.version.cuda else "it is built without CUDA"
        raise StartupError(f"--device cuda cannot work with this torch: {cause}. Or give --device cpu.")
    from tgi_server.platforms.cpu.device import CpuDevice

    rank_binding.pin_cores(rank_info, config)
    reason = _AS_ASKED if wanted == "cpu" else "no card was found"
    return DeviceOpener("cpu", reason, lambda model: CpuDevice(config, model, build, rank_info.local_count))


def _open_hpu(config: Config, model: ModelSpec) -> "Device":
    from tgi_server.platforms.hpu.device import HpuDevice

    return HpuDevice(config, model)


def _open_planned(config: Config, name: str, model: ModelSpec) -> "Device":
    from tgi_server.platforms.hpu.linear_methods import choose_method
    from tgi_server.platforms.interface import PlanningDevice

    assert config.platform.device_memory is not None
    if name == "cuda":
        return PlanningDevice(cuda_spec(config, model, config.platform.device_memory))
    spec = hpu_spec(config, model, config.platform.device_memory)
    spec = fp8.with_fp8(spec, config, fp8.select(config, model, on_paper=True))
    return PlanningDevice(spec, partial(choose_method, config, model, spec, spec.rates.name.replace(" ", "")))
