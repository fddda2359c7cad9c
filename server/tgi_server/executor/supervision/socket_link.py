"""The private folder of an engine's socket, and a link to it from the path that TGI's benchmark uses."""

import contextlib
import errno
import logging
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tgi_server.config.socket_paths import is_served, socket_path
from tgi_server.protocol.errors import StartupError

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def engine_link(prefix: str, engine_socket: Path) -> Iterator[None]:
    """Serving does not depend on it, so several launchers can share a machine."""
    link = socket_path(prefix)
    try:
        if link.is_symlink() or link.is_socket():
            if is_served(link):
                raise OSError(errno.EADDRINUSE, "Another server is there")
            link.unlink()
        link.symlink_to(engine_socket)
    except OSError as error:
        cause = str(error.strerror or error).lower()
        logger.info(
            "The static benchmark cannot attach at %s (%s): give another --shard-uds-path.", link, cause
        )
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if link.readlink() == engine_socket:
                link.unlink()


def private_folder() -> "tempfile.TemporaryDirectory[str]":
    """Only this user can enter it, which is what keeps the engine's socket private."""
    try:
        return tempfile.TemporaryDirectory(prefix="tgi-", ignore_cleanup_errors=True)
    except OSError as error:
        raise StartupError(
            f"No temporary folder can be made ({error.strerror}): free some space, or set TMPDIR."
        ) from None
