"""Tells a stalled engine from a busy one."""

from collections.abc import Callable

from tgi_server.protocol.heartbeat import Heartbeat, Phase

# How long an engine may go without a beat, in stall timeouts: using no processor, and using one.
# Loading and compiling may wait for the Hub, or for another server's lock on the cache.
# A blocking read from a card spins, so a busy processor is no sign of progress there.
_ALLOWANCES = {
    Phase.SERVING_ON_CARD: (1, 1),
    Phase.SERVING: (1, 10),
    Phase.COMPILING: (10, 120),
    Phase.LOADING: (10, 120),
}
_BUSY_SHARE = 0.05
_SAMPLE_SECONDS = 0.5


class Watchdog:
    def __init__(
        self,
        heartbeat: Heartbeat,
        processor_seconds: Callable[[], float],
        is_stopped: Callable[[], bool],
        timeout: float,
    ) -> None:
        self._heartbeat = heartbeat
        self._processor_seconds = processor_seconds
        self._is_stopped = is_stopped
        self._timeout = timeout
        self._beats = -1
        self._sampled_at = 0.0
        self._used: float | None = None
        self._silent = self._idle = self._stopped = 0.0

    def check(self, now: float) -> float | None:
        """The seconds without a beat, if they are too many."""
        if (elapsed := now - self._sampled_at) < _SAMPLE_SECONDS:
            return None
        self._sampled_at, heartbeat = now, self._heartbeat
        # If the whole container was paused, that time is not the engine's fault.
        elapsed = min(elapsed, 2 * _SAMPLE_SECONDS)
        # A suspended rank achieves nothing, whatever the phase is and however busy the other ranks look.
        self._stopped = self._stopped + elapsed if self._is_stopped() else 0.0
        if self._stopped > self._timeout:
            return self._stopped
        # A first start may download for hours.
        if heartbeat.beats != self._beats or (heartbeat.phase == Phase.LOADING and not heartbeat.was_ready):
            self._beats, self._used, self._silent, self._idle = heartbeat.beats, None, 0.0, 0.0
            return None
        before, self._used = self._used, self._processor_seconds()
        is_busy = before is not None and abs(self._used - before) > _BUSY_SHARE * elapsed
        self._silent += elapsed
        self._idle = 0.0 if is_busy else self._idle + elapsed
        most_idle, most_silent = (self._timeout * factor for factor in _ALLOWANCES[Phase(heartbeat.phase)])
        return self._silent if self._idle > most_idle or self._silent > most_silent else None
