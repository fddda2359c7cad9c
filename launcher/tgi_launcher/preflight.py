"""What can be found wrong before any child starts."""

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
    if config.observability.otlp_endpoint is not None:
        tracing.require_extra()
    if (
        config.lora.adapter_dir
        and not config.training.fine_tuning
        and not os.path.isdir(os.path.expanduser(config.lora.adapter_dir))
    ):
        raise StartupError(f"--adapter-dir {config.lora.adapter_dir} is not a folder: name one.")
    if config.multimodal.image_dir and not os.path.isdir(os.path.expanduser(config.multimodal.image_dir)):
        raise StartupError(f"--image-dir {config.multimodal.image_dir} is not a folder: name one.")


@contextlib.contextmanager
def listen(config: Config, port: int, port_flag: str) -> Iterator[tuple[int, ...]]:
    """Takes the port now, so that a clash shows at once and not after the weights load.

    Gives one socket's descriptor for each address of --hostname that this host has.
    """

    def refusal(error: OSError, flag: str) -> StartupError:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or str(error)
        return StartupError(
            f"Cannot listen on {config.server.hostname} port {port} ({cause.lower()}): choose another {flag}."
        )

    try:
        resolved = socket.getaddrinfo(config.server.hostname, port, type=socket.SOCK_STREAM)
    except OSError as error:
        raise refusal(error, "--hostname") from None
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
                    raise refusal(error, port_flag) from None
                unavailable.append(error)
            else:
                descriptors.append(stack.enter_context(listener).fileno())
        if not descriptors:
            raise refusal(unavailable[0], "--hostname")
        yield tuple(descriptors)
