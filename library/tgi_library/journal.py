"""A batch's results: a line each, added as they come, so that a stop loses none."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

from tgi_protocol.errors import ConfigError
from tgi_protocol.training import write_whole

FORMAT_VERSION = 1

_START = b'{"format_version": '


class Journal:
    """`keys` are by line of the input, and change with all that its answer depends on."""

    def __init__(self, path: Path, file: BinaryIO, keys: Mapping[int, str]) -> None:
        self.done: dict[int, bytes] = {}
        self.failed: dict[int, bytes] = {}  # in this run; those of an earlier one are tried again
        self._path, self._file, self._keys = path, file, keys
        file.seek(0)
        *lines, torn = file.read().split(b"\n")
        if not (torn.startswith(_START) or _START.startswith(torn)):
            raise self._foreign("its last line is not a result")
        for number, line in enumerate(lines, 1):
            if line.strip():
                self._take(number, line)
        file.truncate(file.tell() - len(torn))

    def add(self, line: int, fields: Mapping[str, Any]) -> None:
        record = {"format_version": FORMAT_VERSION, "line": line, **fields, "key": self._keys[line]}
        text = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
        self._file.write(text + b"\n")
        self._file.flush()
        (self.failed if "error" in fields else self.done)[line] = text

    def put_in_order(self) -> None:
        records = self.done | self.failed
        write_whole(self._path, b"".join(records[line] + b"\n" for line in sorted(records)))

    def _take(self, number: int, text: bytes) -> None:
        try:
            record = json.loads(text)
            is_later, line, key = (
                record["format_version"] > FORMAT_VERSION,
                int(record["line"]),
                record["key"],
            )
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._foreign(f"its line {number} is not a result") from None
        if is_later:
            raise ConfigError(f"--output {self._path} is from a later release: upgrade tgi-hpu.")
        if "error" not in record:
            if self._keys.get(line) != key:
                raise self._foreign(f"its answer to line {line} is for another prompt, model or setting")
            self.done[line] = text.strip()

    def _foreign(self, cause: str) -> ConfigError:
        return ConfigError(f"--output {self._path} cannot be resumed, as {cause}: name a new file.")


@contextlib.contextmanager
def open_journal(path: Path, keys: Mapping[int, str]) -> Iterator[Journal]:
    if os.path.exists(path) and not path.is_file():
        raise ConfigError(f"--output {path} must be a plain file, as a run resumes from it.")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("a+b"))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing to --output {path}: wait for it.") from None
        except OSError as error:
            raise ConfigError(f"--output {path} cannot be written ({error.strerror}).") from None
        yield Journal(path.resolve(), file, keys)
