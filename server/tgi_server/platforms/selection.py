"""Chooses the device. This module imports no torch, as some settings must come before that import."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from tgi_server.config import environment
from tgi_server.config.cards import visible_cards
from tgi_server.config.compile_cache import compile_cache, compiled_folder
from tgi_server.config.config import Config
from tgi_server.config.parallel import SINGLE_RANK, RankInfo
from tgi_server.planner.specs import ModelSpec
from tgi_server.platforms import rank_binding
from tgi_server.platforms.cpu import native_build
from tgi_server.platforms.cuda.spec import cuda_spec
from tgi_server.platforms.hpu import bridge
from tgi_server.platforms.hpu.fp8 import selection as fp8
from tgi_server.platforms.hpu.spec import GAUDI_SETTINGS, hpu_spec
from tgi_server.platforms.xla import setup as xla
from tgi_server.protocol.errors import StartupError

if TYPE_CHECKING:
    from tgi_server.platforms.interface import Device

logger = logging.getLogger(__name__)

Opener = Callable[[ModelSpec], "Device"]

_ASKED = "as --device asks"
_INDUCTOR_CACHE = "TORCHINDUCTOR_CACHE_DIR"


def likely_device(config: Config, preferred: str) -> str:
    """A guess at what --device auto finds, for when no device's software may load yet."""
    if config.platform.device != "auto":
        return config.platform.device
    if preferred == "xla" and xla.is_installed():
        return preferred
    if bridge.is_installed() and visible_cards(config, "hpu"):
        return "hpu"
    return "cuda" if preferred == "cuda" and visible_cards(config, "cuda") else "cpu"


def prepare_device(config: Config, plan_only: bool = False, rank_info: RankInfo = SINGLE_RANK) -> Opener:
    """Sets the environment, imports torch, and finds the device. The result opens it for a model."""
    if (
        plan_only
        and config.platform.device_memory is not None
        and config.platform.device not in ("cpu", "xla")
    ):
        environment.export({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
        _refuse_int8(config)
        return _explained(partial(_on_paper, config), "on paper, as --device-memory is given")
    # By default an idle OpenMP thread spins for milliseconds. That outlasts any gap within a step, and
    # once another process wants a core, it starves the very thread that it waits for.
    environment.export({"GOMP_SPINCOUNT": "5000"}, override=False)
    rank_binding.share_threads(rank_info, config)
    cache = compile_cache(config)
    if (
        config.platform.compile_cache
        or config.platform.rebuild_compile_cache
        or _INDUCTOR_CACHE not in environment.variables()
    ):
        environment.export({_INDUCTOR_CACHE: str(compiled_folder(config, cache / "inductor"))})

    if config.platform.device in ("auto", "hpu"):
        if bridge.is_installed():
            rank_binding.choose_gaudi(rank_info, config)
        obstacle = bridge.load(config, cache)
        if obstacle is None:
            _refuse_int8(config)
            reason = _ASKED if config.platform.device == "hpu" else "a Gaudi card is present"
            return _explained(partial(_open_hpu, config), reason)
        if config.platform.device == "hpu":
            elsewhere = "give --device-memory 96GiB" if plan_only else "give --device cpu"
            raise StartupError(f"No Gaudi card can be used: {obstacle}. To do without one, {elsewhere}.")
        if bridge.is_installed():
            logger.warning("No Gaudi card can be used: %s.", obstacle)
    environment.export({"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    fp8.refuse_without_gaudi(config)
    for name in GAUDI_SETTINGS:
        if config.settings()[name] is not None:
            logger.info("%s has no effect: it is for Gaudi.", name.upper())
    if config.platform.device == "xla":
        _refuse_int8(config)
        xla.load(config, cache)
        from tgi_server.platforms.xla.device import XlaDevice

        return _explained(partial(XlaDevice, config), _ASKED)
    return _prepare_without_gaudi(config, cache, rank_info)


def _prepare_without_gaudi(config: Config, cache: Path, rank_info: RankInfo) -> Opener:
    # Weights stream through the cores on every step; huge pages spare the TLB.
    environment.export({"THP_MEM_ALLOC_ENABLE": "1"}, override=False)
    # The kernels build while torch and transformers are imported.
    wants_kernels = config.platform.device != "cuda" and not config.platform.disable_custom_kernels
    build = native_build.start(cache) if wants_kernels else None
    import torch

    # It counts until the first call that asks for a GPU.
    if config.platform.device != "cpu" and torch.version.cuda:
        rank_binding.choose_gpu(rank_info, config)
    if config.platform.device != "cpu" and torch.cuda.is_available():
        from tgi_server.platforms.cuda.device import CudaDevice

        _refuse_int8(config)
        return _explained(
            partial(CudaDevice, config), _ASKED if config.platform.device == "cuda" else "a GPU is present"
        )
    if config.platform.device == "cuda":
        cause = "it finds no GPU" if torch.version.cuda else "it is built without CUDA"
        raise StartupError(f"--device cuda cannot work with this torch: {cause}. Or give --device cpu.")
    from tgi_server.platforms.cpu.device import CpuDevice

    rank_binding.pin_cores(rank_info, config)
    reason = _ASKED if config.platform.device == "cpu" else "no card was found"
    return _explained(lambda model: CpuDevice(config, model, build, rank_info.local_count), reason)


def _refuse_int8(config: Config) -> None:
    if config.model.quantize == "int8":
        raise StartupError("--quantize int8 is for the CPU: give --device cpu, or --quantize fp8 on Gaudi.")


def _open_hpu(config: Config, model: ModelSpec) -> "Device":
    from tgi_server.platforms.hpu.device import HpuDevice

    return HpuDevice(config, model)


def _on_paper(config: Config, model: ModelSpec) -> "Device":
    from tgi_server.platforms.interface import PlanningDevice

    assert config.platform.device_memory is not None
    if config.platform.device == "cuda":
        fp8.refuse_without_gaudi(config)
        return PlanningDevice(cuda_spec(config, model, config.platform.device_memory))
    spec = hpu_spec(config, model, config.platform.device_memory)
    return PlanningDevice(fp8.with_fp8(spec, config, fp8.select(config, model, on_paper=True)))


def _explained(open_device: Opener, reason: str) -> Opener:
    def open_and_explain(model: ModelSpec) -> "Device":
        device = open_device(model)
        device.spec = replace(device.spec, choice_reason=reason)
        return device

    return open_and_explain
