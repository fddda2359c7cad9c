"""The `text-generation-server` command and its subcommands."""

import argparse
import json
import logging
import sys

from rich.console import Console

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure
from tgi_server.config.command_line import CommandParser
from tgi_server.config.logs import configure_logging
from tgi_server.config.parallel import ParallelLayout, RankInfo
from tgi_server.entrypoints import export
from tgi_server.entrypoints.batch import command as batch
from tgi_server.entrypoints.tgi_shard import command as serve
from tgi_server.executor.engine_config import create_engine_config
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.planner import report
from tgi_server.planner.buckets import MAX_MODEL_BUCKETS
from tgi_server.protocol.errors import StartupError
from tgi_server.tools import download, measure
from tgi_server.tools.chat import command as chat
from tgi_server.tools.doctor import command as doctor
from tgi_server.tools.quantize import command as quantize
from tgi_server.tools.tune import tune
from tgi_server.utils.garbage_collector import collect_rarely

logger = logging.getLogger(__name__)


def main() -> None:
    about = "Commands for models and the engine. To start a server, run text-generation-launcher."
    parser = CommandParser(prog="text-generation-server", description=about)
    parser.epilog = "`%(prog)s COMMAND --help` lists a command's flags."
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    chat.add_command(commands)
    download.add_command(commands)
    summary = "tell whether a model fits, for how many requests and about how fast, without loading weights"
    plan = commands.add_parser("plan", help=summary, description=summary)
    plan.add_argument("--json", action="store_true", help="print it as JSON")
    plan.add_argument("--buckets", action="store_true", help="also list the buckets")
    text = f"fit at most N buckets (default: {MAX_MODEL_BUCKETS}) to past traffic, for later launches"
    plan.add_argument("--tune", type=int, nargs="?", const=MAX_MODEL_BUCKETS, metavar="N", help=text)
    add_flags(plan)
    plan.set_defaults(run=_print_plan)
    for add_command in (batch.add_command, export.add_command, quantize.add_command, measure.add_command):
        add_command(commands)
    summary = "check this machine and, given --model-id, a model on it; write a report to attach to a bug"
    doctor.add_arguments(commands.add_parser("doctor", help=summary, description=summary))
    serve.add_command(commands)
    flags = parser.parse_args()
    configure_logging()
    collect_rarely()
    try:
        flags.run(flags)
    except StartupError as error:
        logger.error("%s", error)
        sys.exit(EXPLAINED_FAILURE)


def _print_plan(flags: argparse.Namespace) -> None:
    config = configure(flags, environment.variables())
    layout = ParallelLayout.of(config)
    rank_info = RankInfo(layout) if config.parallel.ray_address else layout.rank_infos(0)[0]
    if flags.tune is None:
        plan = create_engine_config(config, plan_only=True, rank_info=rank_info, may_pool=True).plan
    else:
        untuned = create_engine_config(
            config.with_settings(tuned_shapes=False), plan_only=True, rank_info=rank_info, may_pool=True
        ).plan
        plan = tune(untuned, config, flags.tune)
    if flags.json:
        print(json.dumps(report.as_json(plan)))
    else:
        Console().print(report.as_table(plan, lists_buckets=flags.buckets or flags.tune is not None))
