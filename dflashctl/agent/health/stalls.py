"""Decide when a silence is a stall, from the run's own pace and whether the job is busy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from ..common.text import duration
from ..logs.progress.tracker import ProgressTracker
from ..system.processes import Process

_WARM_AFTER = 5
_MEDIAN_GAP_FACTOR = 5
_LONGEST_PAUSE_FACTOR = 3
# Minimum allowances. A warm job has settled into its steps. A busy one may be compiling.
_WARM_IDLE, _WARM_BUSY = 60.0, 10 * 60.0
_COLD_IDLE, _COLD_BUSY = 10 * 60.0, 30 * 60.0
# Threads that poll a queue stay well below these.
_BUSY_CORES = 0.02
_BUSY_BYTES_PER_S = 50_000
_MAX_WINDOW = 30.0
# A longer break in the supervisor's own loop means that the machine was frozen or suspended.
_FROZEN_AFTER = 20.0


class Stall(TypedDict):
    at: float
    message: str
    # False for a busy job whose log never showed progress, since it may be healthy but silent.
    certain: bool


class Allowance(NamedTuple):
    since: float  # the time of the last sign of life
    idle: float  # how long an idle job may go without another; `busy` is for a busy job
    busy: float


def allowance(
    tracker: ProgressTracker, started: float, stall_after: float | None, after_error: bool
) -> Allowance:
    """Return how long the job may be silent. `after_error` says that its log ends in an error."""
    stepping = tracker.arrivals > 0 and not tracker.finished
    # A lone progress line may be a start-up message of a job whose steps have an unknown shape.
    by_progress = stepping and (tracker.arrivals > 1 or bool(stall_after))
    since = max(started, tracker.moved or 0, 0 if by_progress else tracker.last_output or 0)
    if stall_after:
        return Allowance(since, stall_after, max(stall_after, 0 if stepping else _COLD_BUSY))
    warm = stepping and tracker.arrivals >= _WARM_AFTER
    if warm:
        usual = tracker.median_gap
    else:
        usual = max([*tracker.gaps, (tracker.moved or started) - started]) if stepping else 0
    learned = max(_MEDIAN_GAP_FACTOR * usual, _LONGEST_PAUSE_FACTOR * tracker.longest_pause)
    idle = _WARM_IDLE if warm or after_error else _COLD_IDLE
    busy = _WARM_BUSY if warm else _COLD_BUSY
    return Allowance(since, max(learned, idle), max(learned, busy))


def describe(tracker: ProgressTracker, quiet: float, idle: bool) -> str:
    if not tracker.arrivals:
        text = f"no progress line yet, and no output for {duration(quiet)}"
    else:
        text = f"no progress for {duration(quiet)}"
        text += "" if tracker.step is None else f" after step {tracker.step}"
        if tracker.gaps:
            usual = tracker.median_gap
            text += f"; it used to come every {duration(usual) if usual >= 10 else f'{usual:.2g}s'}"
    return text + ("; the job uses no CPU" if idle else "")


class StallWatch:
    """Detect a stall. It samples the job's CPU use only after half of the allowance is gone."""

    def __init__(self, job: Callable[[], Iterable[Process]], started: float) -> None:
        self._job = job
        self.started = self._looked = started
        self._sample: tuple[float, float, float] | None = None
        self._idle = False

    def check(self, tracker: ProgressTracker, allowed: Allowance, now: float) -> Stall | None:
        if now - self._looked > _FROZEN_AFTER:
            self.started = now
        self._looked = now
        quiet = now - max(allowed.since, self.started)
        if quiet < allowed.idle / 2:
            self._sample, self._idle = None, False
            return None
        self._look(now, min(allowed.idle / 3, _MAX_WINDOW))
        if quiet < (allowed.idle if self._idle else allowed.busy):
            return None
        message = describe(tracker, quiet, self._idle)
        return {"at": now, "message": message, "certain": self._idle or tracker.arrivals > 1}

    def _look(self, now: float, window: float) -> None:
        if self._sample and now - self._sample[0] < window:
            return
        processes = list(self._job())
        usages = [process.usage() for process in processes]
        seconds, moved = sum(e[0] for e in usages), sum(e[1] for e in usages)
        if self._sample:
            then, seconds_before, moved_before = self._sample
            self._idle = (
                abs(seconds - seconds_before) < _BUSY_CORES * (now - then)
                and abs(moved - moved_before) < _BUSY_BYTES_PER_S * (now - then)
                and not any(process.waits_for_a_device() for process in processes)
            )
        self._sample = (now, seconds, moved)
