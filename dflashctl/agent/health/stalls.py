"""When silence is a stall: by the run's own pace, and by whether its processes are at work."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from ..common.text import duration
from ..logs.progress_tracker import Pace
from ..system.processes import Process

_WARM_AFTER = 5
_TIMES_THE_USUAL_GAP = 5
_TIMES_THE_LONGEST_PAUSE = 3
# The least that each case gets. A job that is asleep is not loading, compiling or evaluating.
_WARM_ASLEEP, _WARM_AT_WORK = 60.0, 10 * 60.0
_COLD_ASLEEP, _COLD_AT_WORK = 10 * 60.0, 30 * 60.0
# Threads that poll a queue stay well below these.
_WORKING_CORES = 0.02
_WORKING_BYTES_PER_S = 50_000
_LONGEST_WINDOW = 30.0
# A longer break in the supervisor's own loop means that the machine was frozen or suspended.
_FROZEN_AFTER = 20.0


class Stall(TypedDict):
    at: float
    message: str
    # False for a busy job whose log never showed progress: it may well be healthy and silent.
    certain: bool


class Allowance(NamedTuple):
    since: float  # the last sign of life
    asleep: float  # how long the job may go without another
    at_work: float


def allowance(pace: Pace, started: float, stall_after: float | None, troubled: bool) -> Allowance:
    """`troubled` says that the last thing in the log is an error."""
    stepping = pace.arrivals > 0 and not pace.finished
    # A lone progress line may be a start-up message of a job whose steps have an unknown shape.
    by_progress = stepping and (pace.arrivals > 1 or bool(stall_after))
    since = max(started, pace.moved or 0, 0 if by_progress else pace.last_output or 0)
    if stall_after:
        return Allowance(since, stall_after, max(stall_after, 0 if stepping else _COLD_AT_WORK))
    warm = stepping and pace.arrivals >= _WARM_AFTER
    if warm:
        usual = pace.usual_gap
    else:
        usual = max([*pace.gaps, (pace.moved or started) - started]) if stepping else 0
    learned = max(_TIMES_THE_USUAL_GAP * usual, _TIMES_THE_LONGEST_PAUSE * pace.longest_pause)
    asleep = _WARM_ASLEEP if warm or troubled else _COLD_ASLEEP
    at_work = _WARM_AT_WORK if warm else _COLD_AT_WORK
    return Allowance(since, max(learned, asleep), max(learned, at_work))


def describe(pace: Pace, quiet: float, asleep: bool) -> str:
    if not pace.arrivals:
        text = f"no progress line yet, and no output for {duration(quiet)}"
    else:
        text = f"no progress for {duration(quiet)}"
        text += "" if pace.step is None else f" after step {pace.step}"
        if pace.gaps:
            usual = pace.usual_gap
            text += f"; it had come every {duration(usual) if usual >= 10 else f'{usual:.2g}s'}"
    return text + ("; the job uses no CPU" if asleep else "")


class StallWatch:
    """It looks at the job's processes only once half of the allowance has gone."""

    def __init__(self, job: Callable[[], Iterable[Process]], started: float) -> None:
        self._job = job
        self.started = self._looked = started
        self._sample: tuple[float, float, float] | None = None
        self._asleep = False

    def check(self, pace: Pace, allowed: Allowance, now: float) -> Stall | None:
        if now - self._looked > _FROZEN_AFTER:
            self.started = now
        self._looked = now
        quiet = now - max(allowed.since, self.started)
        if quiet < allowed.asleep / 2:
            self._sample, self._asleep = None, False
            return None
        self._look(now, min(allowed.asleep / 3, _LONGEST_WINDOW))
        if quiet < (allowed.asleep if self._asleep else allowed.at_work):
            return None
        message = describe(pace, quiet, self._asleep)
        return {"at": now, "message": message, "certain": self._asleep or pace.arrivals > 1}

    def _look(self, now: float, window: float) -> None:
        if self._sample and now - self._sample[0] < window:
            return
        processes = list(self._job())
        efforts = [process.effort() for process in processes]
        seconds, moved = sum(e[0] for e in efforts), sum(e[1] for e in efforts)
        if self._sample:
            then, seconds_before, moved_before = self._sample
            self._asleep = (
                abs(seconds - seconds_before) < _WORKING_CORES * (now - then)
                and abs(moved - moved_before) < _WORKING_BYTES_PER_S * (now - then)
                and not any(process.waits_for_a_device() for process in processes)
            )
        self._sample = (now, seconds, moved)
