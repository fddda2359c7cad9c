"""The layout of an artifact's folder, and the manifest that holds its settings and checksums."""

import os
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec
from msgspec.structs import replace

from tgi_server.protocol.errors import StartupError
from tgi_server.utils.atomic_files import sync, write_atomically

FORMAT_VERSION = 1
MANIFEST, PLAN, MODEL, COMPILED, ADAPTERS = "manifest.json", "plan.json", "model", "compiled", "adapters"
UNFINISHED = ".unfinished-export"  # marks a folder that a later export may clear and reuse

_CHUNK_BYTES = 2**22


class FileRecord(msgspec.Struct, frozen=True):
    size: int
    crc32: int


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The content of manifest.json. The field names are a stored format."""

    format_version: int = FORMAT_VERSION
    source: str
    releases: dict[str, str]
    device: str
    replica: tuple[int, int]  # the tensor-parallel and pipeline-parallel sizes
    # Settings by name: those that apply anywhere, only on `device`, and only there with the same `replica`.
    settings: dict[str, Any]
    device_settings: dict[str, Any]
    limits: dict[str, Any]
    # Whether the limits leave room for an 8-bit KV cache's scales, which release 0.1.0 did not plan.
    counts_cache_scales: bool = False
    files: dict[str, FileRecord] = {}
    crc32: int = 0  # the checksum of all the other fields


def is_artifact(folder: Path) -> bool:
    """Returns whether the folder is an artifact, finished or not. A folder with its own config is not one."""
    has_parts = any(os.path.exists(folder / name) for name in (MANIFEST, PLAN, COMPILED, UNFINISHED))
    return has_parts and not any(os.path.exists(folder / f"{kind}config.json") for kind in ("", "adapter_"))


def model_folder(folder: Path) -> Path:
    return folder / MODEL if is_artifact(folder) else folder


def write_manifest(folder: Path, manifest: Manifest) -> None:
    """Finishes an export: flushes every file to disk, and then writes the manifest with their checksums."""
    entries = sorted(set(folder.rglob("*")) - {folder / UNFINISHED})
    for path in (*entries, folder):
        sync(path)
    paths = list(filter(Path.is_file, entries))
    with ThreadPoolExecutor() as pool:
        names = (path.relative_to(folder).as_posix() for path in paths)
        files = dict(zip(names, pool.map(file_record, paths), strict=True))
    fields = msgspec.to_builtins(replace(manifest, files=files))
    write_atomically(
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
        raise _damaged_error(folder, f"{MANIFEST} cannot be read ({error})") from None
    paths = map(PurePosixPath, manifest.files)
    if manifest.crc32 != _crc32(fields) or any(path.is_absolute() or ".." in path.parts for path in paths):
        raise _damaged_error(folder, f"{MANIFEST} has been changed")
    return manifest


def verify(folder: Path, manifest: Manifest) -> None:
    """Raises StartupError if a file is unreadable or differs from its record in the manifest."""

    def check_file(name: str) -> str | None:
        try:
            return None if file_record(folder / name) == manifest.files[name] else f"{name} has been changed"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"

    with ThreadPoolExecutor() as pool:
        for cause in filter(None, pool.map(check_file, manifest.files)):
            raise _damaged_error(folder, cause)


def _crc32(fields: dict[str, Any]) -> int:
    """Returns a checksum of the parsed content, so that an editor's line endings do not affect it."""
    return zlib.crc32(msgspec.json.encode(fields | {"crc32": 0}, order="sorted"))


def file_record(path: Path) -> FileRecord:
    size = crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            size, crc32 = size + len(chunk), zlib.crc32(chunk, crc32)
    return FileRecord(size, crc32)


def _damaged_error(folder: Path, cause: str) -> StartupError:
    return StartupError(f"The artifact {folder} is damaged, as {cause}: copy or export it again.")
