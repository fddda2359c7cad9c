"""Keeps copies of the adapters of --lora-adapters in the launch's private folder.

The router makes them before it serves. An engine that restarts reads the copies, as the user's folders
and the Hub's branches may have changed or gone since.
"""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from tgi_server.config.config import Config
from tgi_server.protocol.adapters import AdapterFiles, AdapterSource
from tgi_server.utils.atomic_files import write_folder


def write_copies(scratch: str, adapters: Mapping[str, AdapterFiles]) -> None:
    for name, files in adapters.items():
        write_folder(copy_folder(scratch, name), files.by_name())


def read_copies(scratch: str, config: Config) -> dict[str, AdapterFiles]:
    """Returns the copies that exist, to be sent to an engine on another host."""
    names = (AdapterSource.parse(entry).name for entry in config.lora.lora_adapters)
    return {name: AdapterFiles.read(path) for name in names if (path := copy_folder(scratch, name)).is_dir()}


def with_copies(scratch: str, config: Config) -> Config:
    """Points each entry of --lora-adapters to its copy, if it has one."""

    def locate(entry: str) -> str:
        folder = copy_folder(scratch, name := AdapterSource.parse(entry).name)
        # An entry cannot spell a path that holds one of its two separators.
        return f"{name}={folder}" if folder.is_dir() and not {"=", "@"} & set(scratch) else entry

    return config.with_settings(lora_adapters=tuple(map(locate, config.lora.lora_adapters)))


def copy_folder(scratch: str, name: str) -> Path:
    return Path(scratch, "launch-adapters", hashlib.sha256(name.encode()).hexdigest()[:16])
