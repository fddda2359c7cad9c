"""Deferred continuous batching: how long training may keep the device from the requests that are there."""

import math
from collections.abc import Hashable

from tgi_server.engine.scheduler import Scheduler
from tgi_server.protocol.messages import StepReport

# Times vary, and a request has a way to go before it gets here.
_MARGIN = 1.3
_USABLE_SHARE = 0.9
_FORGETTING = 0.2


class Timings:
    """An estimate rises at once, and falls slowly."""

    def __init__(self) -> None:
        self._seconds: dict[Hashable, float] = {}

    def note(self, key: Hashable, seconds: float) -> None:
        known = self._seconds.get(key, seconds)
        self._seconds[key] = max(seconds, known + _FORGETTING * (seconds - known))

    def of(self, key: Hashable) -> float:
        return _MARGIN * self._seconds.get(key, math.inf)

    def of_piece(self, key: Hashable) -> float:
        """One that is yet to be measured must get its chance, even if the engine is never idle."""
        return self.of(key) if key in self._seconds else 2 * _MARGIN * max(self._seconds.values(), default=0)


class Deferral:
    def __init__(self, scheduler: Scheduler, bound: float, pause: float) -> None:
        self._timings = Timings()
        self._scheduler = scheduler
        self._bound = bound
        self._pause = pause
        self._stepped_at = 0.0
        self._prefilled = 0

    def note_step(self, report: StepReport, prefill_tokens: int, now: float) -> None:
        """`prefill_tokens` is the engine's count so far."""
        tokens, self._prefilled, self._stepped_at = prefill_tokens - self._prefilled, prefill_tokens, now
        if report.kind == "decode":
            self._timings.note("decode", report.seconds)
        elif tokens:
            self._timings.note(("prefill", tokens.bit_length()), report.seconds / tokens)

    def slack(self, now: float) -> float:
        """Seconds until the engine must take its next step."""
        scheduler = self._scheduler
        if not scheduler.running:
            return min(self._latest_starts(), default=math.inf) - now
        # A queue beside running streams is at its limit, or is about to join them.
        if scheduler.waiting or any(sequence.num_unscheduled > 1 for sequence in scheduler.running.values()):
            return -math.inf
        return self._stepped_at + _USABLE_SHARE * self._pause - self._timings.of("decode") - now

    def _latest_starts(self) -> list[float]:
        """For each waiting request, when serving must begin for it to start in time behind the others."""
        starts, ahead, most = [], 0, self._scheduler.budget.prefill_tokens
        for sequence in self._scheduler.waiting:
            starts.append(
                sequence.arrived_at + _USABLE_SHARE * self._bound - self._seconds_to_read(ahead, most)
            )
            ahead += len(sequence.token_ids)
        # The next one could arrive now, and must not find more before it than it may wait for.
        if starts and self._seconds_to_read(ahead, most) > _USABLE_SHARE * self._bound:
            return [-math.inf]
        return starts

    def _seconds_to_read(self, tokens: int, most: int) -> float:
        """Of the whole steps that they fill, each with a decode step after it."""
        if not (steps := tokens // most):
            return 0
        rates = (self._timings.of(("prefill", bits)) for bits in range(most.bit_length(), 0, -1))
        rate = next((each for each in rates if each < math.inf), math.inf)
        return steps * (most * rate + self._timings.of("decode"))
