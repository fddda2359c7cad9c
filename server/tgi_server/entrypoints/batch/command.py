"""`text-generation-server batch`: answers a file of prompts, and resumes if it was stopped."""

import argparse
import asyncio
import hashlib
import json
import logging
import signal
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure, with_config_file
from tgi_server.config.compatibility import refuse_settings
from tgi_server.config.config import Config, flag_name
from tgi_server.entrypoints.batch.input_lines import read_input
from tgi_server.entrypoints.batch.journal import Journal, KeyFunction, open_journal
from tgi_server.entrypoints.batch.openai_lines import OpenAILine, find_openai_lines
from tgi_server.entrypoints.batch.record_lines import DEFAULTS, RecordLine
from tgi_server.entrypoints.batch.runner import BatchRunner, Line
from tgi_server.entrypoints.llm.settings import SERVER_ONLY
from tgi_server.frontend.data_files.record import Record
from tgi_server.protocol.errors import ConfigError, GenerationError, StartupError

logger = logging.getLogger(__name__)

# The launcher's settings that go into a line's key. Stored results hold the key, so this list is fixed.
_MODEL_SETTINGS = (
    "model_id",
    "revision",
    "config_override",
    "tokenizer_override",
    "lora_adapters",
    "random_weights",
)
_INTERRUPTED = 128 + signal.SIGINT


def add_command(commands: Any) -> None:
    summary = "answer a file of prompts; the same command again goes on where it stopped"
    parser = commands.add_parser("batch", help=summary, description=summary)
    parser.add_argument(
        "--input", type=Path, required=True, metavar="FILE", help="JSON Lines, a JSON list, CSV or plain text"
    )
    parser.add_argument(
        "--output", type=Path, required=True, metavar="FILE", help="JSON Lines file for the results"
    )
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="maximum tokens in an answer (default: 256, or the route's for OpenAI's batch lines)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="X",
        help="sampling temperature (default: 0, greedy, or the route's for OpenAI's batch lines)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seed for the lines without one (default: 0)"
    )
    add_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    flags = with_config_file(flags)
    refuse_settings(
        {flag_name(name): getattr(flags, name, None) for name in SERVER_ONLY}, "it is for the server"
    )
    variables = {
        name: text for name, text in environment.variables().items() if name.lower() not in SERVER_ONLY
    }
    config = configure(flags, variables)
    given = {name: value for name in DEFAULTS if (value := getattr(flags, name)) is not None}
    records = read_input(flags.input)
    if flags.output.resolve() == flags.input.resolve():
        raise ConfigError("--output is the same file as --input: name another.")
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as nohup leaves the second
            signal.signal(stop, lambda *_: signal.raise_signal(signal.SIGINT))
    keys = _key_function(records, given, flags.seed, config)
    with open_journal(flags.output, len(records), keys) as journal:
        try:
            asyncio.run(BatchRunner(journal, _lines(records, given, journal)).run(config))
            journal.sort()
        except KeyboardInterrupt:
            logger.warning(
                "Stopped after %d of %d lines. The same command goes on.", len(journal.done), len(records)
            )
            sys.exit(_INTERRUPTED)
        except (OSError, GenerationError) as error:
            raise StartupError(f"Stopped, as {error}. The same command goes on.") from None
    logger.info("%d answers are in %s.", len(journal.done), flags.output)
    if journal.failed:
        logger.error(
            "%d lines have an error in place of an answer; the first is %d.",
            len(journal.failed),
            min(journal.failed),
        )
        sys.exit(1)


def _key_function(
    records: Mapping[int, Record], given: dict[str, Any], seed: int, config: Config
) -> KeyFunction:
    model = [config.settings()[name] for name in _MODEL_SETTINGS]
    common = {
        RecordLine.format_version: json.dumps([DEFAULTS | given, seed, *model]),
        OpenAILine.format_version: json.dumps([given, seed, *model]),
    }

    def key(number: int, format_version: int) -> str:
        text = f"{common[format_version]}{number} {records[number].source}"
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    return key


def _lines(records: Mapping[int, Record], given: dict[str, Any], journal: Journal) -> dict[int, Line]:
    openai_lines = find_openai_lines(records, given)
    if any(journal.format_versions.get(number) == RecordLine.format_version for number in openai_lines):
        logger.info("OpenAI's lines are answered with `outputs`, as the earlier ones were.")
        openai_lines = {}
    copied_fields: set[str] = set()
    return {
        number: openai_lines.get(number) or RecordLine(record, given, copied_fields)
        for number, record in records.items()
    }
