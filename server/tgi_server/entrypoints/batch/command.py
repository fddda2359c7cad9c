"""`text-generation-server batch`: answers a file of prompts, and resumes if it was stopped."""

import argparse
import asyncio
import dataclasses
import hashlib
import json
import logging
import signal
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from tgi_server.config import environment
from tgi_server.config.arguments import add_flags, configure
from tgi_server.config.compatibility import refuse_settings
from tgi_server.config.config import Config, flag_name
from tgi_server.entrypoints.batch.input_lines import other_fields, read_input, read_line
from tgi_server.entrypoints.batch.journal import Journal, Origin, open_journal
from tgi_server.entrypoints.batch.line_settings import read_line_settings
from tgi_server.entrypoints.engines import for_each, open_async_llm
from tgi_server.entrypoints.llm.params import new_generation
from tgi_server.entrypoints.llm.results import complete
from tgi_server.entrypoints.llm.settings import SERVER_ONLY
from tgi_server.frontend.async_llm import AsyncLLM
from tgi_server.frontend.data_files.prompt import PROMPT_FIELDS
from tgi_server.frontend.data_files.record import Record
from tgi_server.protocol.errors import ConfigError, GenerationError, RequestError, StartupError
from tgi_server.protocol.rpc import EngineCalls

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
# With the model's identity, these make an answer's `Origin`. All other settings may change between two runs.
_GENERATION_SETTINGS = ("text_generation_server_ignore_eos_token", "watermark_gamma", "watermark_delta")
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
        "--max-tokens", type=int, default=256, metavar="N", help="maximum tokens in an answer (default: 256)"
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        metavar="X",
        help="sampling temperature (default: 0, greedy)",
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="seed for the lines without one (default: 0)"
    )
    add_flags(parser)
    parser.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    refuse_settings(
        {flag_name(name): getattr(flags, name, None) for name in SERVER_ONLY}, "it is for the server"
    )
    variables = {
        name: text for name, text in environment.variables().items() if name.lower() not in SERVER_ONLY
    }
    config = configure(flags, variables)
    defaults = {"max_tokens": flags.max_tokens, "temperature": flags.temperature}
    lines = read_input(flags.input)
    if flags.output.resolve() == flags.input.resolve():
        raise ConfigError("--output is the same file as --input: name another.")
    common = json.dumps([defaults, flags.seed, *(config.settings()[name] for name in _MODEL_SETTINGS)])
    keys = {
        number: hashlib.sha256(f"{common}{number} {record.source}".encode()).hexdigest()[:16]
        for number, record in lines.items()
    }
    for stop in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(stop) != signal.SIG_IGN:  # as nohup leaves the second
            signal.signal(stop, lambda *_: signal.raise_signal(signal.SIGINT))
    with open_journal(flags.output, keys) as journal:
        batch = _Batch(
            journal, defaults, {n: (record, keys[n]) for n, record in lines.items() if n not in journal.done}
        )
        try:
            if journal.done and batch.remaining and not journal.origins:
                logger.warning("The earlier answers do not state their model, so it cannot be checked.")
            # Even finished results are not passed off as this model's until it is known to be the same.
            if batch.remaining or journal.origins:
                logger.info("%d of %d lines are left to answer.", len(batch.remaining), len(lines))
                asyncio.run(batch.run(config))
            journal.sort()
        except KeyboardInterrupt:
            logger.warning(
                "Stopped after %d of %d lines. The same command goes on.", len(journal.done), len(lines)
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


class _Batch:
    """Answers the lines that have no result yet, and writes each result to the journal."""

    def __init__(
        self, journal: Journal, defaults: dict[str, Any], remaining: dict[int, tuple[Record, str]]
    ) -> None:
        self.remaining = remaining  # by line: its record, and its key
        self._journal = journal
        self._defaults = defaults
        self._copied_fields: set[str] = set()

    async def run(self, config: Config) -> None:
        async def answer(line: int) -> None:
            self._journal.add(line, await self._answer(llm, *self.remaining[line]))
            bar.update()

        done = len(self._journal.done)
        async with open_async_llm(self._pinned(config)) as llm:
            model = await llm.replicas.call(EngineCalls.model_identity)
            settings = {
                name: value
                for name, value in config.non_default_settings().items()
                if name in _GENERATION_SETTINGS
            }
            self._journal.continue_with(Origin(model, settings))
            with tqdm(initial=done, total=done + len(self.remaining), unit="prompt", disable=None) as bar:
                await for_each(llm, self.remaining, answer)

    def _pinned(self, config: Config) -> Config:
        """Pins a model from the Hub to the commit that gave the earlier answers, as its branch may move."""
        commit = next((origin.model.commit for origin in self._journal.origins), None)
        if commit is None:
            return config
        logger.info("Using commit %s of %s, as the earlier answers did.", commit, config.model.model_id)
        return config.with_settings(revision=commit)

    async def _answer(self, llm: AsyncLLM, record: Record, key: str) -> dict[str, Any]:
        used = frozenset(PROMPT_FIELDS)
        try:
            prompt, line_fields, used = read_line(record)
            settings = read_line_settings(line_fields, self._defaults, llm.adapters.names)
            generation = new_generation(llm, settings.apply_to(prompt), settings.params, int(key, 16))
            await generation.prepare()
        except GenerationError:  # the engine is gone, and would fail every line
            raise
        except (RequestError, ValueError) as error:
            return self._extra(record, used) | {"error": str(error)}
        result = await complete(generation, settings.params)
        for error_text in filter(None, (output.error for output in result.outputs)):
            return self._extra(record, used) | {"error": error_text}
        fields = dataclasses.asdict(
            result, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None}
        )
        fields["prompt_tokens"] = len(fields.pop("prompt_token_ids"))
        return self._extra(record, used) | fields

    def _extra(self, record: Record, used: frozenset[str]) -> dict[str, Any]:
        others = other_fields(record, used)
        if new := others.keys() - self._copied_fields:
            self._copied_fields |= new
            logger.info(
                "These fields are no settings, and are copied to `extra`: %.200s.", ", ".join(sorted(new))
            )
        return {"extra": others} if others else {}
