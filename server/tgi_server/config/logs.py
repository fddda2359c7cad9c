"""Sets up every process's logging, with one line of text or JSON for each record and no secrets in it."""

import json
import logging
import re
import select
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime, timezone
from typing import TextIO
from urllib.parse import quote

from tgi_server.config import environment
from tgi_server.config.config import HIDDEN

LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
_OUR_LOGGERS = ("tgi_launcher", "tgi_patches", "tgi_server")
# A Hub token, and the user and password of a URL.
_SECRET_TEXT = re.compile(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)")
# Shorter values, such as `true`, also occur by chance.
_MIN_SECRET_LENGTH = 6
_FIELDS = "tgi_fields"
_is_shard = False
_secrets: set[str] = set()


def without_secrets(text: str, secrets: Iterable[str]) -> str:
    for secret in sorted(filter(text.__contains__, secrets), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, HIDDEN)
    return _SECRET_TEXT.sub(HIDDEN, text)


def hide_in_logs(*secrets: str | None) -> None:
    """Hides these secrets in all later log lines, since a library's error may quote one."""
    _secrets.update(filter(None, secrets))


def hide_secrets(text: str) -> str:
    return without_secrets(text, _secrets)


def with_fields(fields: Mapping[str, object]) -> dict[str, object]:
    """Returns the `extra` of a record with fields. They follow its message, or are keys of its JSON."""
    return {_FIELDS: {name: value for name, value in fields.items() if value is not None}} if fields else {}


def _as_word(value: object) -> str:
    """Percent-encodes what could pass for another field or another line."""
    return quote(value, safe="/:,@+{}[]%", errors="replace") if isinstance(value, str) else str(value)


def _printable(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


class _Formatter(logging.Formatter):
    def __init__(self, json_output: bool) -> None:
        super().__init__()
        self._json_output = json_output

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        target = ".".join(record.name.split(".")[: 2 if record.name.startswith("tgi_server") else 1])
        fields = {
            name: hide_secrets(value) if isinstance(value, str) else value
            for name, value in getattr(record, _FIELDS, {}).items()
        }
        message = hide_secrets(record.getMessage())
        trace = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        trace = hide_secrets(trace)
        if self._json_output and not _is_shard:
            fields = {"message": message + trace} | fields
            return json.dumps(
                {"timestamp": timestamp, "level": record.levelname, "fields": fields, "target": target}
            )
        if fields:
            message += ":" + "".join(f" {name}={_as_word(value)}" for name, value in fields.items())
        # A message may quote a user's text, which must not forge a line or drive the terminal.
        line = message if message.isprintable() else "".join(map(_printable, message))
        if self._json_output:
            return json.dumps({"text": line + trace, "record": {"level": {"name": record.levelname}}})
        return f"{timestamp} {record.levelname:7} {target}: {line}{trace}"


class _Handler(logging.StreamHandler):  # type: ignore[type-arg]
    """Drops the lines with fields, which come with traffic, while the stream is full.

    A script that stops reading at the ready line would otherwise block the server after some requests.
    """

    _dropped = 0

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, _FIELDS) and self._is_full():
            self._dropped += 1
            return
        if self._dropped:
            text = f"{self._dropped} lines were dropped, as the log was not being read."
            super().emit(logging.LogRecord(__name__, logging.WARNING, "", 0, text, None, None))
            self._dropped = 0
        super().emit(record)

    def _is_full(self) -> bool:
        try:
            return not select.select([], [self.stream], [], 0)[1]
        except (OSError, TypeError, ValueError):  # it is not a file
            return False


def log_handler() -> "logging.StreamHandler[TextIO]":
    """Returns the handler of `configure_logging`, or one for standard error in a program that uses `LLM`."""
    own = (handler for handler in logging.getLogger().handlers if isinstance(handler, _Handler))
    return next(own, None) or logging.StreamHandler()


def configure_logging(level: str = "info", json_output: bool = False) -> None:
    """Sets the level of this project's loggers. Libraries never log anything below a warning."""
    hide_in_logs(*map(environment.variables().get, environment.HUB_TOKEN_NAMES))
    handler = _Handler(sys.stdout if _is_shard else sys.stderr)
    handler.setFormatter(_Formatter(json_output))
    logging.basicConfig(level=max(logging.WARNING, LEVELS[level]), handlers=[handler], force=True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(LEVELS[level])


def log_as_shard(json_output: bool) -> None:
    """Sends the log to stdout, where TGI's launcher reads it, and uses the JSON format that it expects."""
    global _is_shard
    _is_shard = True
    configure_logging(json_output=json_output)
