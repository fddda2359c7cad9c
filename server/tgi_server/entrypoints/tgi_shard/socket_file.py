"""The shard's socket. TGI's launcher takes the file's existence to mean that the shard is ready."""

import os
import socket
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tgi_server.config.paths import is_served
from tgi_server.protocol.errors import StartupError

_MAX_PATH_BYTES = 107


class SocketFile:
    """The socket of one rank, at PREFIX-RANK."""

    def __init__(self, prefix: str, rank: int = 0) -> None:
        self.path = Path(f"{prefix}-{rank}").expanduser().absolute()
        self.url = f"unix://{self.path}"
        self._is_ours = False

    def remove_stale(self) -> None:
        """Removes what a killed shard left, and finds out now whether binding will work."""
        if len(os.fsencode(self.path)) > _MAX_PATH_BYTES:
            raise self._refusal(f"a socket's path may have {_MAX_PATH_BYTES} bytes")
        if not (os.path.isdir(self.path.parent) and os.access(self.path.parent, os.W_OK | os.X_OK)):
            raise self._refusal(f"{self.path.parent} is not a writable folder")
        if not os.path.lexists(self.path):
            return
        # A link to nothing is what a killed launcher left.
        if self.path.exists() and not self.path.is_socket():
            raise self._refusal("it exists, and is not a socket")
        try:
            if is_served(self.path):
                raise self._refusal("another process listens there")
            self.path.unlink()
        except OSError as error:
            raise self._refusal(str(error.strerror or error).lower()) from None

    def bind(self, server: Any) -> None:
        # gRPC would replace even a live socket, and another shard may have come while this one loaded.
        self.remove_stale()
        self._is_ours = True
        try:
            server.add_insecure_port(f"unix://{quote(os.fsencode(self.path))}")
        except RuntimeError:
            raise self._refusal("binding failed") from None
        # The protocol has no key, so the socket is private whatever the umask is.
        self.path.chmod(0o600)

    def bind_idle(self) -> socket.socket:
        """Creates the file with no service behind it, for a rank that the router never calls."""
        self.remove_stale()
        self._is_ours, listener = True, socket.socket(socket.AF_UNIX)
        try:
            listener.bind(str(self.path))
        except OSError:
            raise self._refusal("binding failed") from None
        listener.listen()
        return listener

    def remove(self) -> None:
        if self._is_ours:
            self.path.unlink(missing_ok=True)

    def _refusal(self, cause: str) -> StartupError:
        return StartupError(f"Cannot listen on {self.path} ({cause}): give another --uds-path.")
