"""Sets up a keeper for each replica, here or on Ray, and takes all down again."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tgi_server.config import environment, tracing
from tgi_server.config.config import Config
from tgi_server.config.socket_paths import socket_path
from tgi_server.executor.supervision import ray_group
from tgi_server.executor.supervision.janitor import Janitor
from tgi_server.executor.supervision.rank_group import LocalGroup
from tgi_server.executor.supervision.socket_link import engine_link, private_folder
from tgi_server.executor.supervision.supervisor import ReplicaSupervisor
from tgi_server.protocol.heartbeat import create_page, open_page

_SECRET_BYTES = 24

ENGINE_MODULE = "tgi_server.executor.engine_process"


class Replicas(NamedTuple):
    keepers: list[ReplicaSupervisor]
    pages: tuple[int, ...]
    janitor: Janitor

    def tend(self, now: float) -> int | None:
        """An exit status, if one cannot start at all or none is left."""
        for keeper in self.keepers:
            keeper.tend(now)
        lost = [keeper for keeper in self.keepers if keeper.failure is not None]
        is_over = len(lost) == len(self.keepers) or not all(keeper.was_ready for keeper in lost)
        return lost[-1].failure if is_over else None


@contextlib.contextmanager
def open_replicas(config: Config, module: str) -> Iterator[Replicas]:
    """They start when they are first tended."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(private_folder())
        environment.export({environment.SCRATCH_NAME: folder})
        janitor = Janitor(folder, str(socket_path(config.server.shard_uds_path)))
        stack.callback(janitor.close)
        if config.parallel.ray_address is None:
            stack.enter_context(engine_link(config.server.shard_uds_path, Path(folder, "engine")))
        else:
            config = stack.enter_context(ray_group.connect(config))
        start = (
            partial(ray_group.RayGroup, module, folder)
            if config.parallel.ray_address
            else partial(LocalGroup, module, folder, janitor)
        )
        pages, keepers = tuple(create_page() for _ in range(config.parallel.data_parallel_size)), []
        # On Ray the engines listen on TCP ports. They share one secret, as they hand cache blocks over.
        secret = secrets.token_hex(_SECRET_BYTES).encode() if config.parallel.ray_address else b""
        for replica, page in enumerate(pages):
            stack.callback(os.close, page)
            open_page(page).secret = secret
            name = "The engine" if len(pages) == 1 else f"Replica {replica}"
            keepers.append(ReplicaSupervisor(name, config, open_page(page), partial(start, replica, page)))
            stack.callback(
                keepers[-1].close, 2 * tracing.FLUSH_SECONDS if config.observability.otlp_endpoint else 0
            )
        yield Replicas(keepers, pages, janitor)
