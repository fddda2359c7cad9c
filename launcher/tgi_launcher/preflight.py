"""The checks that can fail before any child process starts, including binding the ports."""

import contextlib
import errno
import os
import socket
from collections.abc import Iterator

from tgi_server.config import tracing
from tgi_server.config.config import Config
from tgi_server.protocol.errors import StartupError

_ADDRESS_ERRORS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT, errno.EINVAL)


def check(config: Config) -> None:
    """Checks that the optional packages and the folders that the settings need are present."""
    if config.observability.otlp_endpoint is not None:
        tracing.require_extra()
    # Fine-tuning creates its folder.
    adapter_dir = None if config.training.fine_tuning else config.lora.adapter_dir
    for flag, folder in (("--adapter-dir", adapter_dir), ("--image-dir", config.multimodal.image_dir)):
        if folder and not os.path.isdir(os.path.expanduser(folder)):
            raise StartupError(f"{flag} {folder} is not a folder: name one.")


@contextlib.contextmanager
def listen(config: Config, port: int, port_flag: str) -> Iterator[tuple[int, ...]]:
    """Binds the port, so that a clash shows at once and not after the weights load.

    Yields a socket's file descriptor for each address of --hostname that this host has.
    """

    def listen_error(error: OSError, flag: str) -> StartupError:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)
        return StartupError(
            f"Cannot listen on {config.server.hostname} port {port} ({cause.lower()}): choose another {flag}."
        )

    try:
        resolved = socket.getaddrinfo(config.server.hostname, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise listen_error(error, "--hostname") from None
    is_dual_stack = config.server.hostname == "::" and socket.has_dualstack_ipv6()
    descriptors, unavailable = [], []
    with contextlib.ExitStack() as stack:
        for family, *_, address in dict.fromkeys(resolved):
            try:
                listener = socket.create_server(
                    address, family=family, backlog=2048, dualstack_ipv6=is_dual_stack
                )
            except OSError as error:
                if error.errno not in _ADDRESS_ERRORS:
                    raise listen_error(error, port_flag) from None
                unavailable.append(error)
            else:
                descriptors.append(stack.enter_context(listener).fileno())
        if not descriptors:
            raise listen_error(unavailable[0], "--hostname")
        yield tuple(descriptors)
