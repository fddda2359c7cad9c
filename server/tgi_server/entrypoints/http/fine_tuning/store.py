"""Stores files and jobs. Each is a folder whose record is written last, which marks it as complete."""

import contextlib
import fcntl
import logging
import os
import re
import secrets
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec
from msgspec import Struct

from tgi_server.entrypoints.http.fine_tuning.schema import Event, FileObject, Job
from tgi_server.protocol.errors import StartupError
from tgi_server.protocol.messages import DEFAULT_TENANT
from tgi_server.protocol.training import FORMAT_VERSION, JobFolder
from tgi_server.utils.atomic_files import (
    PRIVATE_FILE,
    append_lines,
    make_folder,
    new_file,
    sync,
    write_atomically,
)

logger = logging.getLogger(__name__)

_RECORD, _EVENTS = "record.json", "events.jsonl"
# Has a folder for each job that was deleted since the launch. Its creation is what deletes the job.
_DELETED_JOBS = "jobs/.deleted"
_ID = re.compile(r"(file|ftjob)-[0-9a-f]{24}")


class FileRecord(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    tenant: str = DEFAULT_TENANT
    file: FileObject


class JobRecord(Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    tenant: str = DEFAULT_TENANT
    job: Job
    base_model: str
    name: str  # the name that its result is served under
    total_steps: int
    starts_at_step: int = -1  # where it last started, and how often in a row
    starts: int = 0
    # The event that tells of the record's last change, so that no crash can part the two.
    last_event: Event | None = None
    is_result_deleted: bool = False


_last_microsecond = 0

RecordT = TypeVar("RecordT", FileRecord, JobRecord)


def new_id(prefix: str) -> str:
    """Returns a new id. Ids sort by age, also when several are made within a microsecond."""
    global _last_microsecond
    _last_microsecond = max(time.time_ns() // 1000, _last_microsecond + 1)
    return f"{prefix}-{_last_microsecond:014x}{secrets.token_hex(5)}"


def new_event(message: str, **fields: Any) -> Event:
    return Event(id=new_id("ftevent"), created_at=int(time.time()), message=message, **fields)


def may_read(root: Path, folder: Path, tenant: str) -> bool:
    """Returns whether a folder of --adapter-dir lies outside the jobs, or in one of the tenant's own.

    It reads the disk, as a job keeps its owner on a server that does not train, or has another model.
    """
    jobs, folder = (root / "jobs").resolve(), folder.resolve()
    if jobs not in folder.parents:
        return True
    job_id = folder.relative_to(jobs).parts[0]
    try:
        return msgspec.json.decode((jobs / job_id / _RECORD).read_bytes(), type=JobRecord).tenant == tenant
    except (OSError, msgspec.DecodeError):
        return tenant == DEFAULT_TENANT and not (root / _DELETED_JOBS / job_id).exists()


class Store:
    """The contents of --adapter-dir. Its writes block, and leave `files` and `jobs` to the event loop."""

    def __init__(self, folder: str, base_model: str) -> None:
        self.root = Path(folder).expanduser().absolute()
        try:
            for name in ("files", "jobs"):
                make_folder(self.root / name, private=True)
                _close_to_others(self.root / name)
            lock = os.open(self.root / "jobs" / ".lock", os.O_WRONLY | os.O_CREAT, PRIVATE_FILE)
            self._lock = os.fdopen(lock, "w")
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            cause = (
                "another server keeps its jobs there"
                if isinstance(error, BlockingIOError)
                else error.strerror
            )
            raise StartupError(f"--adapter-dir {self.root} cannot be used ({cause}): name another.") from None
        self._remove_incomplete()
        deleted = self._finish_deletions()
        self.files = {record.file.id: record for record in self._records("files", FileRecord)}
        # Those of another model stay as they are, for when that is served again.
        self.jobs = {
            each.job.id: each
            for each in self._records("jobs", JobRecord)
            if each.base_model == base_model and each.job.id not in deleted
        }
        for record in self.jobs.values():
            if record.is_result_deleted:
                self.remove_result(record.job.id)

    def files_of(self, tenant: str) -> dict[str, FileObject]:
        return {file_id: record.file for file_id, record in self.files.items() if record.tenant == tenant}

    def jobs_of(self, tenant: str) -> dict[str, JobRecord]:
        return {job_id: record for job_id, record in self.jobs.items() if record.tenant == tenant}

    def content_path(self, file_id: str) -> Path:
        return self.root / "files" / file_id / "content"

    def add_file(self, filename: str, content: IO[bytes], tenant: str) -> FileRecord:
        path = self.content_path(file_id := new_id("file"))
        with self.making(path.parent):
            with new_file(path, private=True) as copy:
                shutil.copyfileobj(content, copy)
                size = copy.tell()
            sync(path.parent)
            file = FileObject(id=file_id, bytes=size, created_at=int(time.time()), filename=filename)
            record = FileRecord(tenant=tenant, file=file)
            write_atomically(path.with_name(_RECORD), msgspec.json.encode(record), private=True)
        return record

    def delete_file(self, file_id: str) -> None:
        folder = self.content_path(file_id).parent
        with contextlib.suppress(FileNotFoundError):
            (folder / _RECORD).unlink()
            sync(folder)
        shutil.rmtree(folder, ignore_errors=True)

    def folder(self, job_id: str) -> JobFolder:
        return JobFolder(self.root / "jobs" / job_id)

    def delete_job(self, job_id: str) -> None:
        """Deletes a job. The next start removes what a crash, or a checkpoint still being written, leaves."""
        make_folder(self.root / _DELETED_JOBS / job_id, private=True)
        shutil.rmtree(self.folder(job_id).path, ignore_errors=True)

    def remove_result(self, job_id: str) -> None:
        """Removes all the adapters of a job whose record says that they are deleted."""
        folder = self.folder(job_id)
        for path in (folder.result, folder.checkpoints, folder.start):
            shutil.rmtree(path, ignore_errors=True)

    def save(self, record: JobRecord) -> None:
        write_atomically(self.folder(record.job.id).path / _RECORD, msgspec.json.encode(record), private=True)
        if record.last_event is not None:
            with contextlib.suppress(OSError):  # the change has been made, and the record holds its event
                self.add_events(record.job.id, [record.last_event])

    def add_events(self, job_id: str, events: Sequence[Event]) -> None:
        append_lines(self.folder(job_id).path / _EVENTS, map(msgspec.json.encode, events))

    def events(self, job_id: str) -> list[Event]:
        """Returns a job's events, oldest first. A step that was repeated after a crash is listed once."""
        last = record.last_event if (record := self.jobs.get(job_id)) else None
        events: dict[object, Event] = {last.id: last} if last else {}
        with contextlib.suppress(FileNotFoundError):
            for line in (self.folder(job_id).path / _EVENTS).read_bytes().splitlines():
                with contextlib.suppress(msgspec.DecodeError):
                    event = msgspec.json.decode(line, type=Event)
                    events[event.data.get("step", event.id)] = event
        return sorted(events.values(), key=lambda event: event.id)

    @contextlib.contextmanager
    def making(self, folder: Path) -> Iterator[None]:
        try:
            make_folder(folder, private=True)
            yield
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _remove_incomplete(self) -> None:
        """Removes the uploads and jobs that a crash cut short. No client was ever told of them."""
        for folder in (*self.root.glob("files/file-*"), *self.root.glob("jobs/ftjob-*")):
            with contextlib.suppress(OSError):
                names = set(os.listdir(folder))
                # A job that has trained has lost its record in some other way, and its adapter is kept.
                if _ID.fullmatch(folder.name) and not names & {_RECORD, "checkpoints", "adapter"}:
                    shutil.rmtree(folder)

    def _finish_deletions(self) -> set[str]:
        """Removes what is left of the jobs that were deleted, and returns their ids."""
        marks = list((self.root / _DELETED_JOBS).glob("*"))
        for mark in marks:
            shutil.rmtree(path := self.folder(mark.name).path, ignore_errors=True)
            with contextlib.suppress(OSError):
                if not path.exists():
                    sync(path.parent)
                    mark.rmdir()
        return {mark.name for mark in marks}

    def _records(self, kind: str, record_type: type[RecordT]) -> Iterator[RecordT]:
        for path in sorted((self.root / kind).glob(f"*/{_RECORD}")):
            try:
                record = msgspec.json.decode(path.read_bytes(), type=record_type)
            except (OSError, msgspec.DecodeError) as error:
                logger.warning("%s cannot be read (%s), and is passed over.", path, error)
                continue
            if record.format_version > FORMAT_VERSION:
                raise StartupError(f"{path} is from a later release: upgrade tgi-hpu.")
            yield record


def _close_to_others(folder: Path) -> None:
    """Removes other users' access to a folder. A group's access is the operator's choice, and stays."""
    with contextlib.suppress(OSError):  # a volume may belong to another user, or have no modes
        folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~stat.S_IRWXO)
