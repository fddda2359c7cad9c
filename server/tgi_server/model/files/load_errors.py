"""Explains why transformers could not load from a folder, by the file that is at fault."""

import codecs
import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from tgi_server.model.files.repository import first_line
from tgi_server.protocol.errors import StartupError

_LFS_POINTER = b"version https://git-lfs"


@contextlib.contextmanager
def explaining_failure(what: str, folder: Path, patterns: Iterable[str]) -> Iterator[None]:
    """`what` completes "Cannot read ...", and `patterns` match the files that the enclosed call reads."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        paths = sorted({path for pattern in patterns for path in folder.glob(pattern)})
        hint = " Give --trust-remote-code to run it." if "trust_remote_code" in str(error) else ""
        cause = " ".join(filter(None, map(_fault, paths))) or first_line(error) + hint
        raise StartupError(f"Cannot read {what}: {cause}") from None


def _fault(path: Path) -> str | None:
    if not os.access(path, os.R_OK) or not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return (
            f"{path} starts with a byte-order mark (BOM), which transformers rejects: "
            "save it as UTF-8 without a BOM."
        )
    return f"{path} is only a Git LFS pointer: run `git lfs pull`." if start == _LFS_POINTER else None
