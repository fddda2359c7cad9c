"""All that is known of an engine before its weights load."""

from typing import TYPE_CHECKING, NamedTuple

from tgi_protocol.config import Config
from tgi_server.plan.planner import Plan

if TYPE_CHECKING:
    from tgi_server.devices.base import Device
    from tgi_server.model.anatomy import Anatomy
    from tgi_server.model.checkpoint import Checkpoint


class Blueprint(NamedTuple):
    config: Config
    checkpoint: "Checkpoint"
    anatomy: "Anatomy"
    device: "Device"
    plan: Plan
