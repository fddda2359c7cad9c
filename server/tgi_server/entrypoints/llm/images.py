"""The forms in which a program gives an image."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import PIL.Image

from tgi_server.protocol.errors import ValidationError
from tgi_server.utils.pixels import to_upright_rgb


def image_source(part: Mapping[str, Any]) -> str | bytes:
    """Returns the URL or the file of a chat's image part.

    Text is a URL, and guarded as one, since it may come from a data set. A Path is the program's own.
    """
    source = next((part[key] for key in (part["type"], "url", "path") if key in part), None)
    if isinstance(source, Mapping):
        source = source.get("url")
    try:
        if isinstance(source, PIL.Image.Image):
            # Its `info` could make the reader turn it again.
            (image := to_upright_rgb(source)).info.clear()
            image.save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
        if isinstance(source, os.PathLike):
            return Path(source).expanduser().read_bytes()
    except (OSError, ValueError) as error:
        raise ValidationError(f"an image cannot be read: {error}") from None
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        return source
    raise ValidationError("an image must be a URL, a Path, a file's bytes or a PIL image")
