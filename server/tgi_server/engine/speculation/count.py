"""Chooses the number of draft tokens from the measured acceptance and step times.

Phases with drafts alternate with a few plain steps, which show what a step costs without them. If no count
is faster than plain decoding, the plain phase goes on until the time that drafting lost is a small share of
it. Then drafting is tried again.
"""

from collections import deque
from collections.abc import Collection
from itertools import accumulate
from statistics import fmean, median

# A phase with drafts ends after so many steps that had any, or after the maximum of all steps.
_TRIAL_STEPS, _STEADY_STEPS, _MAX_PHASE_STEPS = 32, 128, 256
_PLAIN_STEPS = 5
_MIN_PAUSE_STEPS = 128
_TRIAL_SHARE = 0.02  # of the time while the count is none, what the trials may lose
# Reading prompts makes no step faster by itself. Drafting stops if it has lost this much time in all.
_MAX_LOSS_SECONDS = 10.0


class _Phase:
    """The measurements of the steps that ran with one count."""

    def __init__(self, count: int, length: int) -> None:
        self.count = count
        self.steps = 0
        self.seconds = 0.0
        self.tokens = 0.0  # that a request got, on average
        # These two leave out the steps in which the proposer caught up.
        self._step_seconds: list[float] = []
        self._accepted = [0.0] * count  # by a draft token's index, the sum of the steps' acceptance rates
        self._steps_left = length

    @property
    def is_over(self) -> bool:
        return not self._steps_left or self.steps >= _MAX_PHASE_STEPS

    def add(self, seconds: float, accepted: Collection[int], has_drafts: bool, is_catching_up: bool) -> None:
        self.steps += 1
        self.seconds += seconds
        self.tokens += 1 + fmean(accepted)
        self._steps_left -= has_drafts
        if not is_catching_up:
            self._step_seconds.append(seconds)
            for index in range(self.count):
                self._accepted[index] += fmean([each > index for each in accepted])

    def best_count(self, plain_seconds: float) -> int:
        """Returns the fastest count up to its own, given that each draft token adds the same time."""
        if (steps := len(self._step_seconds)) < _PLAIN_STEPS:
            return self.count
        each = max(fmean(self._step_seconds) - plain_seconds, 0) / self.count
        tokens = list(accumulate(self._accepted, initial=steps))
        return max(range(self.count + 1), key=lambda count: tokens[count] / (plain_seconds + count * each))


class AdaptiveCount:
    """The number of draft tokens for one size of batch. It starts at the maximum."""

    def __init__(self, maximum: int) -> None:
        self.count = self.maximum = maximum
        self._phase = _Phase(maximum, _TRIAL_STEPS)
        self._plain_seconds: deque[float] = deque(maxlen=_PLAIN_STEPS)
        self._plain_steps = 0
        self._saved_seconds = 0.0  # by drafting so far; a loss is negative

    def record(
        self, count: int, seconds: float, accepted: Collection[int], *, has_drafts: bool, is_catching_up: bool
    ) -> None:
        """Takes a decode step that ran with `count`, and each of its requests' accepted draft tokens."""
        if count != self.count or not self.maximum:  # it was scheduled before the count changed
            return
        if count:
            self._phase.add(seconds, accepted, has_drafts, is_catching_up)
            if self._phase.is_over:
                self.count = self._plain_steps = 0
            return
        self._plain_steps += 1
        self._plain_seconds.append(seconds)
        if self._plain_steps == _PLAIN_STEPS:
            self._judge(median(self._plain_seconds))
        elif self._plain_steps > _PLAIN_STEPS:
            self._saved_seconds = min(self._saved_seconds + _TRIAL_SHARE * seconds, 0)
            if self._plain_steps >= _MIN_PAUSE_STEPS and not self._saved_seconds:
                self._start(self.maximum, _TRIAL_STEPS)

    def _judge(self, plain_seconds: float) -> None:
        phase = self._phase
        saved = phase.tokens * plain_seconds - phase.seconds
        self._saved_seconds = min(self._saved_seconds + saved, _MAX_LOSS_SECONDS)
        if not (best := phase.best_count(plain_seconds)):
            self._saved_seconds = min(self._saved_seconds, saved)
        elif self._saved_seconds > -_MAX_LOSS_SECONDS:
            # If every draft token was worth its time, one more may be too.
            self._start(min(best + (best == phase.count), self.maximum), _STEADY_STEPS)

    def _start(self, count: int, length: int) -> None:
        self.count, self._phase = count, _Phase(count, length)
