"""Loads a rank with the features that the settings ask for, and plugs those into its engine."""

import logging
from typing import NamedTuple

from msgspec.structs import replace

from tgi_protocol.messages import EngineInfo
from tgi_server.adapters.layers import AdaptedShare
from tgi_server.adapters.runner import AdapterRunner
from tgi_server.adapters.shelf import Shelf
from tgi_server.blueprint import Blueprint
from tgi_server.engine.engine import Engine
from tgi_server.engine.step import Runner
from tgi_server.model.loading import load_model
from tgi_server.model.parts import ModelParts
from tgi_server.model.profiling import with_profiler
from tgi_server.model.runner import ModelRunner
from tgi_server.model.share import WHOLE, Share
from tgi_server.parallel.ranks import Handlers, Ranks
from tgi_server.training.passes import Rig
from tgi_server.training.sharing import SharingRunner
from tgi_server.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Loaded(NamedTuple):
    parts: ModelParts
    model: ModelRunner
    runner: Runner  # around that
    peak_while_loading: int
    handlers: Handlers
    rig: Rig | None = None
    sharing: SharingRunner | None = None


def load_rank(blueprint: Blueprint, share: Share = WHOLE, index: int = 0) -> Loaded:
    config, _, anatomy, device, plan = blueprint
    logger.info("Loading the weights.")
    adapted = AdaptedShare(share, plan, device) if plan.model.adapters.slots else None
    parts = load_model(blueprint, adapted or share)
    peak = device.peak_memory()
    model = ModelRunner(parts, plan, device, config)
    if adapted is None:
        return Loaded(parts, model, with_profiler(model, config, device, index), peak, {})
    adapted.routing.row_inputs = model.state.row_inputs
    sharing = SharingRunner(model, device)
    runner = AdapterRunner(sharing, adapted, anatomy.facts.linears_by_name, device)
    rig = Rig(parts, adapted.routing, plan.model, device)
    return Loaded(
        parts, model, with_profiler(runner, config, device, index), peak, runner.handlers(), rig, sharing
    )


def equip(engine: Engine, info: EngineInfo, blueprint: Blueprint, loaded: Loaded, ranks: Ranks) -> EngineInfo:
    config, checkpoint, anatomy, _, plan = blueprint
    if loaded.rig is None or loaded.sharing is None:
        return info
    shelf = Shelf(engine.scheduler, ranks, plan.model.adapters, anatomy.facts.linears_by_name)
    engine.plugins.append(shelf)
    if config.fine_tuning:
        loaded.sharing.trainer = Trainer(engine, loaded.rig, config)
        engine.plugins.append(loaded.sharing.trainer)
    versions = {name: shelf.add(files) for name, files in checkpoint.adapters.items()}
    return replace(info, adapters=versions, training_tokens=plan.model.adapters.training_tokens)
