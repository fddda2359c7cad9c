"""Writes a batch's results, a line each as they come, so that an interrupted run loses none."""

import contextlib
import fcntl
import json
import os
from collections.abc import Callable, Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from tgi_server.protocol.errors import ConfigError, StartupError, is_full_disk
from tgi_server.protocol.model_identity import ModelIdentity
from tgi_server.utils.atomic_files import write_atomically

# Each result states its own version. That of 1 has `outputs`, and that of 2 is a line of OpenAI's output.
LATEST_FORMAT_VERSION = 2

# Returns the digest of a line's text and of the command's settings, by its number and its result's version.
KeyFunction = Callable[[int, int], str]

_START = b'{"format_version": '


class Origin(Struct, frozen=True, omit_defaults=True):
    """What an answer depends on besides its key. Most of it is known only once the model is loaded."""

    model: ModelIdentity
    settings: dict[str, Any] = {}  # the launcher's settings that affect generation, unless at their defaults

    def changes_since(self, earlier: "Origin") -> str | None:
        names = sorted(self.settings.keys() | earlier.settings.keys())
        changed = (name for name in names if self.settings.get(name) != earlier.settings.get(name))
        changes = [
            self.model.changes_since(earlier.model),
            *(f"{name.upper()} has changed" for name in changed),
        ]
        return "; ".join(filter(None, changes)) or None


class Journal:
    """The output file, with the results of earlier runs."""

    def __init__(self, path: Path, file: FileIO, line_count: int, key: KeyFunction) -> None:
        self.key = key
        self.done: dict[int, bytes] = {}
        self.format_versions: dict[int, int] = {}  # of the earlier answers, by line
        self.failed: dict[int, bytes] = {}  # in this run; those of an earlier one are tried again
        self.origins: list[Origin] = []  # of the earlier answers; those of release 0.1.0 state none
        self._path, self._file, self._line_count = path, file, line_count
        self._origin: Any = None
        file.seek(0)
        *lines, torn = file.readall().split(b"\n")
        if not (torn.startswith(_START) or _START.startswith(torn)):
            raise self._cannot_resume("its last line is not a result")
        for number, line in enumerate(lines, 1):
            if line.strip():
                self._read_result(number, line)
        self._size = file.tell() - len(torn)
        file.truncate(self._size)

    def continue_with(self, origin: Origin) -> None:
        """Refuses another origin than that of the earlier answers, and marks the new ones with it."""
        for changes in filter(None, map(origin.changes_since, self.origins)):
            raise ConfigError(
                f"--output {self._path} cannot be resumed, as {changes}: undo that, or name a new file."
            )
        self._origin = msgspec.to_builtins(origin)

    def add(self, line: int, version: int, fields: Mapping[str, Any]) -> None:
        record = {"format_version": version, "line": line, **fields, "key": self.key(line, version)}
        if is_answer := fields.get("error") is None:
            record["origin"] = self._origin
        text = json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace")
        with self._writing():
            self._append(text + b"\n")
        (self.done if is_answer else self.failed)[line] = text

    def sort(self) -> None:
        records = self.done | self.failed
        content = b"".join(records[line] + b"\n" for line in sorted(records))
        with self._writing():
            self._file.seek(0)
            if self._file.readall() == content:  # a copy would need as much room again
                os.fsync(self._file.fileno())
            else:
                write_atomically(self._path, content)

    def _append(self, data: bytes) -> None:
        try:
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
        except OSError:
            # A result that found room later would otherwise follow half a line.
            with contextlib.suppress(OSError):
                self._file.truncate(self._size)
            raise
        self._size += len(data)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            fix = "Free some space, and the" if is_full_disk(error) else "Once it can, the"
            raise StartupError(
                f"Stopped after {len(self.done)} of {self._line_count} lines, as --output {self._path} "
                f"cannot be written ({error.strerror}). {fix} same command goes on."
            ) from None

    def _read_result(self, number: int, text: bytes) -> None:
        try:
            record = json.loads(text)
            if (version := record["format_version"]) > LATEST_FORMAT_VERSION:
                raise ConfigError(f"--output {self._path} is from a later release: upgrade tgi-hpu.")
            line, key = int(record["line"]), record["key"]
            origin = msgspec.convert(record.get("origin"), Origin | None)
        except (ValueError, TypeError, KeyError, RecursionError, msgspec.ValidationError):
            raise self._cannot_resume(f"its line {number} is not a result") from None
        if record.get("error") is None:
            if not self._has_key(line, version, key):
                raise self._cannot_resume(
                    f"its answer to line {line} is for another prompt, model or setting"
                )
            self.done[line], self.format_versions[line] = text.strip(), version
            if origin is not None and origin not in self.origins:
                self.origins.append(origin)

    def _has_key(self, line: int, version: int, key: str) -> bool:
        try:
            return self.key(line, version) == key
        except KeyError:  # the input has no such line
            return False

    def _cannot_resume(self, cause: str) -> ConfigError:
        return ConfigError(f"--output {self._path} cannot be resumed, as {cause}: name a new file.")


@contextlib.contextmanager
def open_journal(path: Path, line_count: int, key: KeyFunction) -> Iterator[Journal]:
    if os.path.exists(path) and not path.is_file():
        raise ConfigError(f"--output {path} must be a plain file, as a run resumes from it.")
    with contextlib.ExitStack() as stack:
        try:
            # Unbuffered, so that a write that has failed is not tried again when the file is closed.
            file = stack.enter_context(path.open("a+b", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            journal = Journal(path.resolve(), file, line_count, key)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing to --output {path}: wait for it.") from None
        except OSError as error:
            raise ConfigError(f"--output {path} cannot be written ({error.strerror}).") from None
        yield journal
