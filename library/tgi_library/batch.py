"""`text-generation-server batch`: answers a JSON Lines file of prompts, and resumes if it was stopped."""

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

from tgi_library.journal import Journal, open_journal
from tgi_library.params import SamplingParams
from tgi_library.prompts import read_chat, read_prompt
from tgi_library.session import Session, open_session
from tgi_library.settings import SERVER_ONLY
from tgi_protocol import environment
from tgi_protocol.config import Config, flag_name
from tgi_protocol.errors import ConfigError, GenerationError, RequestError, StartupError
from tgi_protocol.settings import add_flags, configure
from tgi_server.conflicts import refuse_settings
from tgi_text.prompts_file import PROMPT_KEYS, find_prompt, read_text

logger = logging.getLogger(__name__)

_PARAMS = {field.name for field in dataclasses.fields(SamplingParams)}
_IDS = "prompt_token_ids"
# What an answer depends on, of the launcher's settings. The others may change between two runs.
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
    summary = "answer a JSON Lines file of prompts; the same command again goes on where it stopped"
    parser = commands.add_parser("batch", help=summary, description=summary)
    parser.add_argument("--input", type=Path, required=True, metavar="FILE", help="a prompt on each line")
    parser.add_argument("--output", type=Path, required=True, metavar="FILE", help="a result on each line")
    parser.add_argument(
        "--max-tokens", type=int, default=256, metavar="N", help="of an answer (default: 256)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="X", help="(default: 0, the likeliest)"
    )
    parser.add_argument(
        "--seed", type=int, default=0, metavar="N", help="of the lines without one (default: 0)"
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
    config, defaults = (
        configure(flags, variables),
        {"max_tokens": flags.max_tokens, "temperature": flags.temperature},
    )
    texts = enumerate(read_text(flags.input, "--input").split("\n"), 1)
    if not (lines := {number: text.strip() for number, text in texts if text.strip()}):
        raise ConfigError(f"--input {flags.input} is empty: give one prompt on each line.")
    if flags.output.resolve() == flags.input.resolve():
        raise ConfigError("--output is the same file as --input: name another.")
    common = json.dumps([defaults, flags.seed, *(getattr(config, name) for name in _MODEL_SETTINGS)])
    keys = {
        number: hashlib.sha256(f"{common}{number} {text}".encode()).hexdigest()[:16]
        for number, text in lines.items()
    }
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    with open_journal(flags.output, keys) as journal:
        batch = _Batch(
            journal, defaults, {n: (text, keys[n]) for n, text in lines.items() if n not in journal.done}
        )
        try:
            if batch.left:
                logger.info("%d of %d lines are left to answer.", len(batch.left), len(lines))
                asyncio.run(batch.run(config))
            journal.put_in_order()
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


def _whole(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


class _Batch:
    def __init__(self, journal: Journal, defaults: dict[str, Any], left: dict[int, tuple[str, str]]) -> None:
        self.left = left  # by line: its text, and its key
        self._journal = journal
        self._defaults = defaults
        self._passed_on: set[str] = set()

    async def run(self, config: Config) -> None:
        async def answer(line: int) -> None:
            self._journal.add(line, await self._answer(session, *self.left[line]))
            bar.update()

        done = len(self._journal.done)
        async with open_session(config) as session:
            with tqdm(initial=done, total=done + len(self.left), unit="prompt", disable=None) as bar:
                await session.for_each(self.left, answer)

    async def _answer(self, session: Session, text: str, key: str) -> dict[str, Any]:
        try:
            entry = json.loads(text)
        except (ValueError, RecursionError) as error:
            return {"error": f"it is not valid JSON ({error})"}
        given = entry if isinstance(entry, dict) else {}
        # A table's export has null in each empty cell, and may write whole numbers with a point.
        fields = {name.lower(): _whole(value) for name, value in given.items() if value is not None}
        record = self._other_fields(given)
        try:
            found = fields[_IDS] if _IDS in fields else find_prompt(entry, "it")
            prompt = read_prompt(found) if _IDS in fields or isinstance(found, str) else read_chat(found)
            params = SamplingParams(
                **self._defaults | {name: fields[name] for name in _PARAMS & fields.keys()}
            )
            prepared = await session.prepare(prompt, params, int(key, 16))
        except GenerationError:  # the engine is gone, and would fail every line
            raise
        except (RequestError, ValueError) as error:
            return record | {"error": str(error)}
        result = await session.complete(prepared)
        for error_text in filter(None, (output.error for output in result.outputs)):
            return record | {"error": error_text}
        record |= dataclasses.asdict(
            result, dict_factory=lambda pairs: {k: v for k, v in pairs if v is not None}
        )
        record["prompt_tokens"] = len(record.pop(_IDS))
        return record

    def _other_fields(self, entry: dict[str, Any]) -> dict[str, Any]:
        others = {
            name: value for name, value in entry.items() if name.lower() not in (*_PARAMS, *PROMPT_KEYS, _IDS)
        }
        if new := others.keys() - self._passed_on:
            self._passed_on |= new
            logger.info(
                "These fields are no settings, and are copied to `extra`: %.200s.", ", ".join(sorted(new))
            )
        return {"extra": others} if others else {}
