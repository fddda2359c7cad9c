"""text-generation-server."""

import argparse
import json
import logging
import sys
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace
from rich.console import Console

from tgi_protocol import environment
from tgi_protocol.child import EXPLAINED_FAILURE
from tgi_protocol.errors import StartupError
from tgi_protocol.logs import configure_logging
from tgi_protocol.mesh import Mesh, Seat
from tgi_protocol.settings import add_flags, configure
from tgi_server import download, measure
from tgi_server.assembly import draw_up
from tgi_server.doctor import command as doctor
from tgi_server.plan import report
from tgi_server.plan.buckets import MAX_MODEL_SHAPES
from tgi_server.quantized import command as quantize
from tgi_server.rpc.shard import command as serve
from tgi_server.tuning.command import tune

logger = logging.getLogger(__name__)


def main(*other_commands: Callable[[Any], None]) -> None:
    parser = argparse.ArgumentParser(prog="text-generation-server", description="The engine's own commands.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve.add_command(commands)
    download.add_command(commands)
    summary = "print the shapes and the memory that a launch would use, without loading weights"
    plan = commands.add_parser("plan", help=summary, description=summary)
    plan.add_argument("--json", action="store_true", help="print it as JSON")
    text = (
        f"fit at most N shapes (default: {MAX_MODEL_SHAPES}) to the traffic served so far, for later launches"
    )
    plan.add_argument("--tune", type=int, nargs="?", const=MAX_MODEL_SHAPES, metavar="N", help=text)
    add_flags(plan)
    plan.set_defaults(run=_print_plan)
    for add_command in (*other_commands, quantize.add_command, measure.add_command):
        add_command(commands)
    summary = "check this machine and, given --model-id, a model on it; write a report to attach to a bug"
    doctor.add_arguments(commands.add_parser("doctor", help=summary, description=summary))
    flags = parser.parse_args()
    configure_logging()
    try:
        flags.run(flags)
    except StartupError as error:
        logger.error("%s", error)
        sys.exit(EXPLAINED_FAILURE)


def _print_plan(flags: argparse.Namespace) -> None:
    config = configure(flags, environment.variables())
    mesh = Mesh.of(config)
    seat = Seat(mesh) if config.ray_address else mesh.seats(0)[0]
    if flags.tune is None:
        plan = draw_up(config, plan_only=True, seat=seat).plan
    else:
        untuned = draw_up(replace(config, tuned_shapes=False), plan_only=True, seat=seat).plan
        plan = tune(untuned, config, flags.tune)
    if flags.json:
        print(json.dumps(report.as_json(plan)))
    else:
        Console().print(report.as_table(plan))
