"""Detects a stalled engine."""

from collections.abc import Callable

from tgi_server.protocol.heartbeat import Heartbeat, Phase

# How many stall timeouts an engine may go without a heartbeat: while its CPU is idle, and in all.
# Loading and compiling may wait for the Hub, or for another server's lock on the cache.
# A blocking read from a card spins, so a busy CPU is no sign of progress there.
_TIMEOUT_FACTORS = {
    Phase.SERVING_ON_CARD: (1, 1),
    Phase.SERVING: (1, 10),
    Phase.COMPILING: (10, 120),
    Phase.LOADING: (10, 120),
}
_BUSY_CPU_FRACTION = 0.05
_SAMPLE_SECONDS = 0.5


class Watchdog:
    """Distinguishes a stalled engine from a busy one by its heartbeat, its phase and its CPU time."""

    def __init__(
        self,
        heartbeat: Heartbeat,
        cpu_seconds: Callable[[], float],
        is_stopped: Callable[[], bool],
        timeout: float,
    ) -> None:
        self._heartbeat = heartbeat
        self._cpu_seconds = cpu_seconds
        self._is_stopped = is_stopped
        self._timeout = timeout
        self._beats = -1
        self._sampled_at = 0.0
        self._last_cpu_seconds: float | None = None
        self._silent = self._idle = self._stopped = 0.0

    def check(self, now: float) -> float | None:
        """Returns the seconds without progress if the engine has stalled, and otherwise None."""
        if (elapsed := now - self._sampled_at) < _SAMPLE_SECONDS:
            return None
        self._sampled_at, heartbeat = now, self._heartbeat
        # If the whole container was paused, that time is not the engine's fault.
        elapsed = min(elapsed, 2 * _SAMPLE_SECONDS)
        # A suspended rank makes no progress, whatever the phase is and however busy the other ranks look.
        self._stopped = self._stopped + elapsed if self._is_stopped() else 0.0
        if self._stopped > self._timeout:
            return self._stopped
        # A first start may download for hours.
        if heartbeat.beats != self._beats or (heartbeat.phase == Phase.LOADING and not heartbeat.was_ready):
            self._beats, self._last_cpu_seconds, self._silent, self._idle = heartbeat.beats, None, 0.0, 0.0
            return None
        before, self._last_cpu_seconds = self._last_cpu_seconds, self._cpu_seconds()
        is_busy = before is not None and abs(self._last_cpu_seconds - before) > _BUSY_CPU_FRACTION * elapsed
        self._silent += elapsed
        self._idle = 0.0 if is_busy else self._idle + elapsed
        max_idle, max_silent = (self._timeout * factor for factor in _TIMEOUT_FACTORS[Phase(heartbeat.phase)])
        return self._silent if self._idle > max_idle or self._silent > max_silent else None
