"""Supervises the data-parallel replicas: kills one that stalls, and restarts one that has exited."""

import contextlib
import errno
import logging
import math
import os
import secrets
import signal
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tgi_server.config import environment, tracing
from tgi_server.config.config import Config
from tgi_server.config.paths import is_served, socket_path
from tgi_server.executor.supervision import ray_group
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.executor.supervision.child_process import describe_exit, private_folder
from tgi_server.executor.supervision.rank_group import LocalRankGroup, RankGroup
from tgi_server.executor.supervision.reaper import Reaper
from tgi_server.executor.supervision.watchdog import Watchdog
from tgi_server.protocol.heartbeat import Heartbeat, Phase, create_heartbeat, open_heartbeat

logger = logging.getLogger(__name__)

ENGINE_MODULE = "tgi_server.executor.engine_process"

_SECRET_BYTES = 24
_MAX_BACKOFF_SECONDS = 30
# An engine that has served for this long resets the count of restarts.
_HEALTHY_SECONDS = 60
_STACK_DUMP_SECONDS = 1


class ReplicaSupervisor:
    """Starts, watches and restarts the rank processes of one replica."""

    def __init__(
        self, name: str, config: Config, heartbeat: Heartbeat, start_group: Callable[[Config], RankGroup]
    ) -> None:
        self._group: RankGroup | None = None
        self.failure: int | None = None  # the exit code, once the supervisor has given up
        self._name = name
        self._config = config
        self._heartbeat = heartbeat
        self._start_group = start_group
        self._restarts = 0
        self._start_at = self._kill_at = 0.0
        self._serving_since = math.inf
        self._will_rebuild = self._has_rebuilt = config.platform.rebuild_compile_cache

    @property
    def was_ready(self) -> bool:
        return self._heartbeat.was_ready

    @property
    def error(self) -> str:
        """The reason that a rank gave for the failure of the last start, or an empty string."""
        return str(self._heartbeat.error.decode(errors="replace"))

    def poll(self, now: float) -> None:
        """Acts on the replica's current state. It must be called several times a second."""
        if self._group is None:
            if self.failure is None and now >= self._start_at:
                self._launch()
        elif (code := self._group.poll()) is not None:
            self.close()
            self._on_exit(code, now)
        elif self._heartbeat.is_stalled:
            if now >= self._kill_at:
                self._group.kill()
        elif (seconds := self._watchdog.check(now)) is not None:
            logger.error("%s has stalled: it has made no progress for %d s.", self._name, seconds)
            self._heartbeat.is_stalled, self._kill_at = True, now + _STACK_DUMP_SECONDS
            self._group.dump_stacks()
        elif self._heartbeat.phase in (Phase.SERVING, Phase.SERVING_ON_CARD):
            self._serving_since = min(self._serving_since, now)

    def close(self, flush_seconds: float = 0) -> None:
        """Stops the ranks, after giving the first `flush_seconds` to export its trace spans."""
        if self._group is not None:
            self._group.close(flush_seconds)
            self._heartbeat.deaths += 1
            self._group = None

    def _launch(self) -> None:
        # Interrupted requests must resume with the same weights, though the Hub's branch may have moved.
        revision = self._heartbeat.model_sha.decode() or self._config.model.revision
        config = self._config.with_settings(revision=revision, rebuild_compile_cache=self._will_rebuild)
        self._heartbeat.error = b""
        self._heartbeat.beat(Phase.LOADING)
        self._will_rebuild, self._serving_since = False, math.inf
        self._group = group = self._start_group(config)
        timeout = config.supervision.engine_stall_timeout
        self._watchdog = Watchdog(self._heartbeat, group.cpu_seconds, group.is_stopped, timeout)

    def _on_exit(self, code: int, now: float) -> None:
        """Logs the exit, and then schedules a restart with exponential backoff or gives up."""
        heartbeat, limit = self._heartbeat, self._config.supervision.max_engine_restarts
        if code != EXPLAINED_FAILURE and not heartbeat.is_stalled:
            logger.error("%s %s.", self._name, describe_exit(code))
        heartbeat.is_stalled = False
        if now - self._serving_since >= _HEALTHY_SECONDS:
            self._restarts = 0
        is_crash = code not in (EXPLAINED_FAILURE, -signal.SIGKILL, -signal.SIGTERM)
        if is_crash and heartbeat.phase == Phase.COMPILING and not self._has_rebuilt:
            logger.warning("The compile cache may be damaged, so the engine restarts and rebuilds it.")
            self._will_rebuild = self._has_rebuilt = True
        elif not heartbeat.was_ready:  # the same start would fail in the same way
            self.failure = EXPLAINED_FAILURE if code == EXPLAINED_FAILURE else 1
        elif self._restarts >= limit:
            logger.error("Giving up after %d restarts in a row, which is --max-engine-restarts.", limit)
            self.failure = 1
        else:
            seconds = min(2**self._restarts // 2, _MAX_BACKOFF_SECONDS)
            self._restarts += 1
            self._start_at = now + seconds
            logger.warning(
                "Restarting %s in %d s (%d of %d).", self._name.lower(), seconds, self._restarts, limit
            )


class Replicas(NamedTuple):
    """The supervisors of all replicas, and what the launcher shares with them."""

    supervisors: list[ReplicaSupervisor]
    heartbeat_fds: tuple[int, ...]  # the descriptor of each replica's heartbeat
    reaper: Reaper

    def poll(self, now: float) -> int | None:
        """Polls each supervisor. Returns an exit code if a replica never started, or if all have failed."""
        for supervisor in self.supervisors:
            supervisor.poll(now)
        failed = [supervisor for supervisor in self.supervisors if supervisor.failure is not None]
        never_started = not all(supervisor.was_ready for supervisor in failed)
        return failed[-1].failure if never_started or len(failed) == len(self.supervisors) else None


@contextlib.contextmanager
def open_replicas(config: Config, module: str) -> Iterator[Replicas]:
    """Creates a supervisor for each replica, locally or on Ray. The first poll starts the processes."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(private_folder())
        stack.enter_context(environment.exported({environment.SCRATCH_NAME: folder}))
        reaper = Reaper(folder, str(socket_path(config.server.shard_uds_path)))
        stack.callback(reaper.close)
        if config.parallel.ray_address is None:
            stack.enter_context(_link_engine_socket(config.server.shard_uds_path, Path(folder, "engine")))
        else:
            config = stack.enter_context(ray_group.connect(config))
        start_group = (
            partial(ray_group.RayRankGroup, module, folder)
            if config.parallel.ray_address
            else partial(LocalRankGroup, module, folder, reaper)
        )
        heartbeat_fds = tuple(create_heartbeat() for _ in range(config.parallel.data_parallel_size))
        supervisors = []
        flush_seconds = 2 * tracing.FLUSH_SECONDS if config.observability.otlp_endpoint else 0
        # On Ray the engines listen on TCP ports. They share one secret, as they transfer KV blocks.
        secret = secrets.token_hex(_SECRET_BYTES).encode() if config.parallel.ray_address else b""
        for replica, heartbeat_fd in enumerate(heartbeat_fds):
            stack.callback(os.close, heartbeat_fd)
            heartbeat = open_heartbeat(heartbeat_fd)
            heartbeat.secret = secret
            name = "The engine" if len(heartbeat_fds) == 1 else f"Replica {replica}"
            supervisor = ReplicaSupervisor(
                name, config, heartbeat, partial(start_group, replica, heartbeat_fd)
            )
            stack.callback(supervisor.close, flush_seconds)
            supervisors.append(supervisor)
        yield Replicas(supervisors, heartbeat_fds, reaper)


@contextlib.contextmanager
def _link_engine_socket(prefix: str, engine_socket: Path) -> Iterator[None]:
    """Links the socket path that TGI's benchmark uses to the engine's socket.

    A failure is only logged, so several launchers can share a machine.
    """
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
