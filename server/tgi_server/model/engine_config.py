"""The result of planning an engine."""

from typing import TYPE_CHECKING, NamedTuple

from tgi_server.config.config import Config
from tgi_server.planner.planner import Plan

if TYPE_CHECKING:
    from tgi_server.model.checkpoint import Checkpoint
    from tgi_server.model.structure import ModelStructure
    from tgi_server.platforms.interface import Device


class EngineConfig(NamedTuple):
    """All that is known of an engine before its weights load."""

    config: Config
    checkpoint: "Checkpoint"
    structure: "ModelStructure"
    device: "Device"
    plan: Plan
