"""Loads a rank with the features that the settings ask for, and plugs those into its engine."""

import logging
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from tgi_server.engine.core import EngineCore
from tgi_server.engine.lora_manager import LoRAManager
from tgi_server.engine.plugin import Plugin
from tgi_server.engine.step import Runner
from tgi_server.executor.rank_rpc import Handlers, Ranks
from tgi_server.model.engine_config import EngineConfig
from tgi_server.model.identity import IdentityCall, fingerprint_model
from tgi_server.model.loading import load_model
from tgi_server.model.lora.base_weights import read_checked
from tgi_server.model.lora.partition import LoRAPartition
from tgi_server.model.lora.sources import given_at_start
from tgi_server.model.partition import WHOLE, ModelPartition
from tgi_server.model.parts import ModelParts
from tgi_server.model.vision.loading import load_tower
from tgi_server.protocol.messages import EngineInfo
from tgi_server.training.passes import Rig
from tgi_server.training.trainer import Trainer
from tgi_server.worker.hf_fallback import FallbackPartition, FallbackRunner
from tgi_server.worker.lora import AdapterRunner
from tgi_server.worker.model_runner import ModelRunner
from tgi_server.worker.profiling import with_profiler
from tgi_server.worker.sharing import SharingRunner
from tgi_server.worker.vision.cache import ImageCache
from tgi_server.worker.vision.encoder import VisionRunner
from tgi_server.worker.vision.preprocessing import ImagePreprocessor

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    parts: ModelParts
    model: ModelRunner
    runner: Runner  # around that
    peak_while_loading: int
    handlers: Handlers
    rig: Rig | None = None
    sharing: SharingRunner | None = None
    plugins: tuple[Plugin, ...] = ()
    vision: VisionRunner | None = None


def load_rank(engine_config: EngineConfig, share: ModelPartition = WHOLE, index: int = 0) -> Loaded:
    config, _, structure, device, plan = engine_config
    logger.info("Loading the weights.")
    share, runner_type = (
        (FallbackPartition(), FallbackRunner) if plan.model.uses_fallback else (share, ModelRunner)
    )
    adapted = LoRAPartition(share, plan, device) if plan.model.adapters.slots else None
    parts = load_model(engine_config, adapted or share)
    peak = device.peak_memory()
    model = runner_type(parts, plan, device, config)
    loaded = Loaded(parts, model, model, peak, {})
    if adapted is not None:
        loaded = _with_adapters(loaded, engine_config, adapted)
    if plan.model.vision and share.holds(structure.table_name):
        loaded = _with_vision(loaded, engine_config)
    return loaded._replace(runner=with_profiler(loaded.runner, config, device, index))


def _with_adapters(loaded: Loaded, engine_config: EngineConfig, adapted: LoRAPartition) -> Loaded:
    _, _, structure, device, plan = engine_config
    adapted.routing.row_inputs = loaded.model.state.row_inputs
    sharing = SharingRunner(loaded.model, device)
    runner = AdapterRunner(sharing, adapted, structure.spec.linears_by_name, device)
    rig = Rig(loaded.parts, adapted.routing, plan.model, device)
    return loaded._replace(runner=runner, handlers=runner.handlers(), rig=rig, sharing=sharing)


def _with_vision(loaded: Loaded, engine_config: EngineConfig) -> Loaded:
    config, checkpoint, structure, device, plan = engine_config
    reader = ImagePreprocessor(
        checkpoint.processor, checkpoint.image_token(checkpoint.processor.tokenizer), config
    )
    pictures = ImageCache(reader.read)
    table = loaded.parts.model.get_submodule(structure.table_name)
    runner = VisionRunner(loaded.runner, table, load_tower(engine_config), pictures, plan, device)
    return loaded._replace(runner=runner, plugins=(pictures,), vision=runner)


def equip(
    engine: EngineCore, info: EngineInfo, engine_config: EngineConfig, loaded: Loaded, ranks: Ranks
) -> EngineInfo:
    config, checkpoint, structure, _, plan = engine_config
    info = replace(info, model_fingerprint=fingerprint_model(engine_config))
    identity_call = IdentityCall(engine_config)
    engine.plugins += (identity_call, *loaded.plugins)
    engine.scheduler.image_pacing = loaded.vision
    if loaded.rig is None or loaded.sharing is None:
        return info
    read = partial(read_checked, config, checkpoint, structure)
    shelf = LoRAManager(engine.scheduler, ranks, plan.model.adapters, read)
    engine.plugins.append(shelf)
    if config.training.fine_tuning:
        loaded.sharing.trainer = Trainer(engine, loaded.rig, config, identity_call.identity)
        engine.plugins.append(loaded.sharing.trainer)
    versions = {}
    for name, files in checkpoint.adapters.items():
        with given_at_start(name):
            versions[name] = shelf.add(files)
    return replace(info, adapters=versions, training_tokens=plan.model.adapters.training_tokens)
