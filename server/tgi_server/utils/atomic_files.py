"""Writes files and folders so that a crash or a power cut leaves the old content or the new."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700


def write_atomically(path: Path, content: bytes, *, private: bool = False) -> None:
    """Replaces the file atomically, and syncs it and its folder.

    An existing file keeps its owner and permissions, and a symlink keeps pointing to it. A new file is
    readable only by its owner if `private`, and otherwise follows the umask.
    """
    path = path.resolve()
    temporary = temporary_path(path)
    temporary.unlink(missing_ok=True)
    try:
        with new_file(temporary, private=private, replaces=path) as file:
            file.write(content)
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
    sync(path.parent)


def write_folder(path: Path, files: Mapping[str, bytes], *, private: bool = False) -> None:
    """Makes the folder appear with all its files or not at all, and permissions as in `write_atomically`."""
    temporary, old = temporary_path(path), path.with_name(f".{path.name}.old")
    make_folder(path.parent, private=private)
    for leftover in (temporary, old):
        shutil.rmtree(leftover, ignore_errors=True)
    try:
        temporary.mkdir(PRIVATE_FOLDER if private else 0o777)
        _copy_permissions(path, temporary)
        for name, content in files.items():
            with new_file(temporary / name, private=private, replaces=path / name) as file:
                file.write(content)
        sync(temporary)
        if path.exists():
            path.rename(old)
        temporary.rename(path)
    except BaseException:
        shutil.rmtree(temporary, ignore_errors=True)
        raise
    sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Appends lines to a private log, and syncs them.

    Each line starts with its line break, so a line that a crash has truncated does not damage the next.
    """
    is_new = not path.exists()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, PRIVATE_FILE), "ab") as file:
        file.write(b"".join(b"\n" + line for line in lines))
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        sync(path.parent)


@contextlib.contextmanager
def new_file(path: Path, *, private: bool, replaces: Path | None = None) -> Iterator[BinaryIO]:
    """Creates a file, with the permissions of the one that it `replaces`, and syncs what is written."""
    starts_private = private or (replaces is not None and replaces.exists())
    descriptor = os.open(
        path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, PRIVATE_FILE if starts_private else 0o666
    )
    with open(descriptor, "wb") as file:
        if replaces is not None:
            _copy_permissions(replaces, path)
        yield file
        file.flush()
        os.fsync(file.fileno())


def make_folder(path: Path, *, private: bool = False) -> None:
    """Creates the folder and its parents durably, unless it exists. Only the folder itself is private."""
    if not path.is_dir():
        make_folder(path.parent)
        path.mkdir(PRIVATE_FOLDER if private else 0o777, exist_ok=True)
        sync(path.parent)


def sync(path: Path) -> None:
    """Flushes a file's content, or a folder's entries, to the disk."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder, and a folder may be write-only.
        if not (path.is_dir() and error.errno in (errno.EINVAL, errno.ENOTSUP, errno.EACCES)):
            raise


def temporary_path(path: Path) -> Path:
    """Returns the temporary name under which `path` is written until it is complete."""
    return path.with_name(f".{path.name}.draft")


def _copy_permissions(source: Path, target: Path) -> None:
    """Copies the owner, the group, the mode and any access control list, as far as this user may."""
    if not source.exists():
        return
    status = source.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.chown(target, owner, group)
    with contextlib.suppress(OSError):  # a mounted bucket or a FAT disk has no modes
        shutil.copystat(source, target)
        os.utime(target)
