"""Keeps a replica running: ends one that stalls, and replaces one that has died."""

import logging
import math
import signal
from collections.abc import Callable

from tgi_server.config.config import Config
from tgi_server.executor.supervision.child_main import EXPLAINED_FAILURE
from tgi_server.executor.supervision.child_process import describe_exit
from tgi_server.executor.supervision.rank_group import Group
from tgi_server.executor.supervision.watchdog import Watchdog
from tgi_server.protocol.heartbeat import Heartbeat, Phase

logger = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 30
# An engine that has served for this long starts the count of restarts anew.
_HEALTHY_SECONDS = 60
_DUMP_SECONDS = 1


class ReplicaSupervisor:
    """Nothing here waits: the launcher calls `tend` several times a second."""

    def __init__(
        self, name: str, config: Config, heartbeat: Heartbeat, start: Callable[[Config], Group]
    ) -> None:
        self._group: Group | None = None
        self.failure: int | None = None  # an exit status, once it has given up
        self._name = name
        self._config = config
        self._heartbeat = heartbeat
        self._start = start
        self._restarts = 0
        self._start_at = self._kill_at = 0.0
        self._serving_since = math.inf
        self._will_rebuild = self._has_rebuilt = config.platform.rebuild_compile_cache

    @property
    def was_ready(self) -> bool:
        return self._heartbeat.was_ready

    def tend(self, now: float) -> None:
        if self._group is None:
            if self.failure is None and now >= self._start_at:
                self._launch()
        elif (code := self._group.poll()) is not None:
            self.close()
            self._mourn(code, now)
        elif self._heartbeat.is_stalled:
            if now >= self._kill_at:
                self._group.kill()
        elif (seconds := self._watchdog.check(now)) is not None:
            logger.error("%s has stalled: it has achieved nothing for %d s.", self._name, seconds)
            self._heartbeat.is_stalled, self._kill_at = True, now + _DUMP_SECONDS
            self._group.dump()
        elif self._heartbeat.phase in (Phase.SERVING, Phase.SERVING_ON_CARD):
            self._serving_since = min(self._serving_since, now)

    def close(self, flush_seconds: float = 0) -> None:
        if self._group is not None:
            self._group.close(flush_seconds)
            self._heartbeat.deaths += 1
            self._group = None

    def _launch(self) -> None:
        # Half-done answers must go on with the same weights, though the Hub's branch may have moved.
        revision = self._heartbeat.model_sha.decode() or self._config.model.revision
        config = self._config.with_settings(revision=revision, rebuild_compile_cache=self._will_rebuild)
        self._heartbeat.beat(Phase.LOADING)
        self._will_rebuild, self._serving_since = False, math.inf
        self._group = group = self._start(config)
        timeout = config.supervision.engine_stall_timeout
        self._watchdog = Watchdog(self._heartbeat, group.processor_seconds, group.is_stopped, timeout)

    def _mourn(self, code: int, now: float) -> None:
        heartbeat, limit = self._heartbeat, self._config.supervision.max_engine_restarts
        if code != EXPLAINED_FAILURE and not heartbeat.is_stalled:
            logger.error("%s %s.", self._name, describe_exit(code))
        heartbeat.is_stalled = False
        if now - self._serving_since >= _HEALTHY_SECONDS:
            self._restarts = 0
        is_own_fault = code not in (EXPLAINED_FAILURE, -signal.SIGKILL, -signal.SIGTERM)
        if is_own_fault and heartbeat.phase == Phase.COMPILING and not self._has_rebuilt:
            logger.warning("Its compiled code may be damaged, so it starts again and rebuilds that.")
            self._will_rebuild = self._has_rebuilt = True
        elif not heartbeat.was_ready:  # the same start would fail in the same way
            self.failure = EXPLAINED_FAILURE if code == EXPLAINED_FAILURE else 1
        elif self._restarts >= limit:
            logger.error("Giving up after %d restarts in a row, which is --max-engine-restarts.", limit)
            self.failure = 1
        else:
            seconds = min(2**self._restarts // 2, _LONGEST_BACKOFF_SECONDS)
            self._restarts += 1
            self._start_at = now + seconds
            logger.warning(
                "Restarting %s in %d s (%d of %d).", self._name.lower(), seconds, self._restarts, limit
            )
