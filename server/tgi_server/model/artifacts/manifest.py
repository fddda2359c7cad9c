"""An artifact's folder, and the manifest that vouches for it."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace

from tgi_server.protocol.errors import StartupError
from tgi_server.utils.atomic_files import sync, write_whole

FORMAT_VERSION = 1
MANIFEST, PLAN, MODEL, COMPILED, ADAPTERS = "manifest.json", "plan.json", "model", "compiled", "adapters"
UNFINISHED = ".unfinished-export"  # is there for as long as an export may start the folder anew

_PIECE_BYTES = 2**22


class FileRecord(msgspec.Struct, frozen=True):
    size: int
    crc32: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    source: str
    releases: dict[str, str]
    device: str
    replica: tuple[int, int]  # shards, and stages
    # Config's fields: those that hold anywhere, on that device, and on that device with that replica.
    settings: dict[str, Any]
    device_settings: dict[str, Any]
    limits: dict[str, Any]
    files: dict[str, FileRecord] = {}
    crc32: int = 0  # of all the rest


def is_artifact(folder: Path) -> bool:
    """Whole or not. An ordinary model may have a file of one of these names too."""
    has_parts = any(os.path.exists(folder / name) for name in (MANIFEST, PLAN, COMPILED, UNFINISHED))
    return has_parts and not any(os.path.exists(folder / f"{kind}config.json") for kind in ("", "adapter_"))


def model_folder(folder: Path) -> Path:
    return folder / MODEL if is_artifact(folder) else folder


def seal(folder: Path, manifest: Manifest) -> None:
    """The last step of an export, once all else is on the disk."""
    entries = sorted(set(folder.rglob("*")) - {folder / UNFINISHED})
    for path in (*entries, folder):
        sync(path)
    paths = list(filter(Path.is_file, entries))
    with ThreadPoolExecutor() as pool:
        files = dict(
            zip(
                (path.relative_to(folder).as_posix() for path in paths),
                pool.map(file_record, paths),
                strict=True,
            )
        )
    fields = msgspec.to_builtins(replace(manifest, files=files))
    write_whole(
        folder / MANIFEST, msgspec.json.format(msgspec.json.encode(fields | {"crc32": _crc32(fields)}))
    )


def read_manifest(folder: Path) -> Manifest:
    if not (folder / MANIFEST).exists():
        raise StartupError(f"{folder} is a half-written artifact, with no {MANIFEST}: export it again.")
    try:
        fields = msgspec.json.decode(
            (folder / MANIFEST).read_bytes().decode("utf-8-sig"), type=dict[str, Any]
        )
        if (version := msgspec.convert(fields.get("format_version"), int)) > FORMAT_VERSION:
            raise StartupError(
                f"{folder} is an artifact of format {version}, from a later release: upgrade tgi-hpu."
            )
        manifest = msgspec.convert(fields, Manifest)
    except (OSError, ValueError, RecursionError, msgspec.DecodeError) as error:
        raise _damaged(folder, f"{MANIFEST} cannot be read ({error})") from None
    paths = map(PurePosixPath, manifest.files)
    if manifest.crc32 != _crc32(fields) or any(path.is_absolute() or ".." in path.parts for path in paths):
        raise _damaged(folder, f"{MANIFEST} has been changed")
    return manifest


def verify(folder: Path, manifest: Manifest) -> None:
    def fault(name: str) -> str | None:
        try:
            return None if file_record(folder / name) == manifest.files[name] else f"{name} has been changed"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor() as pool:
        for cause in filter(None, pool.map(fault, manifest.files)):
            raise _damaged(folder, cause)


def _crc32(fields: dict[str, Any]) -> int:
    """Of the content, so that an editor's line ends do not matter."""
    return zlib.crc32(msgspec.json.encode(fields | {"crc32": 0}, order="sorted"))


def file_record(path: Path) -> FileRecord:
    size = crc32 = 0
    with path.open("rb") as file:
        while piece := file.read(_PIECE_BYTES):
            size, crc32 = size + len(piece), zlib.crc32(piece, crc32)
    return FileRecord(size, crc32)


def _damaged(folder: Path, cause: str) -> StartupError:
    return StartupError(f"The artifact {folder} is damaged, as {cause}: copy or export it again.")
