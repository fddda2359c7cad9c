"""A link from the path that TGI's benchmark knows to the engine's private socket."""

import contextlib
import errno
import logging
from collections.abc import Iterator
from pathlib import Path

from tgi_protocol.socket_paths import is_served, socket_path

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
