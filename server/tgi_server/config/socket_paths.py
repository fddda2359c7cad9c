"""The Unix socket at which TGI's tools look for an engine."""

import socket
from pathlib import Path

from tgi_server.config.groups import ServerConfig

DEFAULT_PREFIX = ServerConfig().shard_uds_path


def socket_path(prefix: str) -> Path:
    """Returns the path of rank 0's socket."""
    return Path(f"{prefix}-0").expanduser().absolute()


def is_served(path: Path) -> bool:
    """Returns whether a process listens on the socket."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
    return True
