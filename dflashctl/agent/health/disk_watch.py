"""Follow the free space of a run's disks, and warn of one that will be full before the run ends."""

from __future__ import annotations

from ..common.messages import Finding
from ..logs.failures import finding
from .forecast import Forecast

_REACH_WHILE_TRAINING = 2.0
# What grows with no step in between is most often a download or one checkpoint, which will end.
_REACH_OTHERWISE = 0.25
_MINUTE, _HOUR, _DAY = 60, 3600, 86400
_BOUNDS = {
    _MINUTE: "within a minute",
    5 * _MINUTE: "within 5 minutes",
    20 * _MINUTE: "within 20 minutes",
    _HOUR: "within an hour",
    4 * _HOUR: "within 4 hours",
    12 * _HOUR: "within 12 hours",
    2 * _DAY: "within 2 days",
    7 * _DAY: "within a week",
}
# A warning that stands is kept up to this multiple of the limits that raised it.
_HYSTERESIS = 1.5


class DiskWatch:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._bound: int | None = None
        self._forget()

    def note(self, now: float, free: int, stepped: bool) -> None:
        """`stepped` says whether the job has made a step since the last sample."""
        self._always.add(now, free)
        if stepped or free > self._between_steps.free:
            self._between_steps.add(now, free)

    def note_full(self) -> None:
        """A rise that filled the disk must not pass as a harmless one when it comes again."""
        self._forget()

    def warning(self, run_seconds_left: float) -> Finding | None:
        """The time is rounded up and sticks, since `watch` prints a finding whenever it changes."""
        forecasts = (self._between_steps.seconds_left(), self._always.seconds_left())
        left = next((seconds for seconds in forecasts if seconds is not None), None)
        limit = min(run_seconds_left, max(_BOUNDS)) * (_HYSTERESIS if self._bound else 1)
        if left is None or left >= limit:
            self._bound = None
            return None
        bound = next((bound for bound in _BOUNDS if left <= bound), max(_BOUNDS))
        if not self._bound or bound < self._bound or left > self._bound * _HYSTERESIS:
            self._bound = bound
        message = f"at this rate, the disk at {self.folder} will be full {_BOUNDS[self._bound]}"
        return finding("disk-filling", message)

    def _forget(self) -> None:
        self._between_steps = Forecast(_REACH_WHILE_TRAINING, checkpoints=True)
        self._always = Forecast(_REACH_OTHERWISE)
