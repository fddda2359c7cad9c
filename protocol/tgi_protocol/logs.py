"""Logging for every process: one line a record, as text or JSON."""

import json
import logging
import sys
from datetime import datetime, timezone

LEVELS = {
    "trace": logging.DEBUG,
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "warning": logging.WARNING,
    "error": logging.ERROR,
}
_OUR_LOGGERS = ("tgi_launcher", "tgi_patches", "tgi_protocol", "tgi_router", "tgi_server", "tgi_text")
_is_shard = False


class _Formatter(logging.Formatter):
    def __init__(self, json_output: bool) -> None:
        super().__init__()
        self._json_output = json_output

    def format(self, record: logging.LogRecord) -> str:
        timestamp = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        target = record.name.partition(".")[0]
        message = record.getMessage()
        trace = f"\n{self.formatException(record.exc_info)}" if record.exc_info else ""
        if self._json_output and not _is_shard:
            fields = {"message": message + trace}
            return json.dumps(
                {"timestamp": timestamp, "level": record.levelname, "fields": fields, "target": target}
            )
        # A message may quote a user's text, which must not forge a line or drive the terminal.
        line = "".join(char if char.isprintable() else repr(char)[1:-1] for char in message)
        if self._json_output:
            return json.dumps({"text": line + trace, "record": {"level": {"name": record.levelname}}})
        return f"{timestamp} {record.levelname:7} {target}: {line}{trace}"


def configure_logging(level: str = "info", json_output: bool = False) -> None:
    """Libraries keep to warnings, whatever our own level is."""
    handler = logging.StreamHandler(sys.stdout if _is_shard else sys.stderr)
    handler.setFormatter(_Formatter(json_output))
    logging.basicConfig(level=max(logging.WARNING, LEVELS[level]), handlers=[handler], force=True)
    for name in _OUR_LOGGERS:
        logging.getLogger(name).setLevel(LEVELS[level])


def log_as_shard(json_output: bool) -> None:
    """From now on, logs go where TGI's launcher reads them, and as JSON have the one form that it shows."""
    global _is_shard
    _is_shard = True
    configure_logging(json_output=json_output)
