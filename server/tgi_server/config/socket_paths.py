"""Where TGI's tools look for an engine."""

import socket
from pathlib import Path

DEFAULT_PREFIX = "/tmp/text-generation-server"


def socket_path(prefix: str) -> Path:
    """That of the first shard."""
    return Path(f"{prefix}-0").expanduser().absolute()


def is_served(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except (ConnectionRefusedError, FileNotFoundError):
            return False
    return True
