"""Decide when a silence is a stall, from the run's own pace and whether the job is busy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypedDict

from ..common.text import duration
from ..logs.progress.pace import Pace
from ..system.processes import Process
from ..system.traffic import tcp_bytes
from .evidence import Evidence

_WARM_AFTER = 5
_MEDIAN_GAP_FACTOR = 5
_LONGEST_PAUSE_FACTOR = 3
# Minimum allowances. A warm job has settled into its steps. A busy one may be compiling.
_WARM_IDLE, _WARM_BUSY = 60.0, 10 * 60.0
_COLD_IDLE, _COLD_BUSY = 10 * 60.0, 30 * 60.0
# Many jobs log each of their first few steps, and from then on only each hundredth.
_FIRST_STEPS, _STEPS_BETWEEN_LINES = 20, 120
# Threads that poll a queue stay well below these.
_BUSY_CORES = 0.02
_BUSY_BYTES_PER_S = 50_000
_MAX_WINDOW = 30.0
# A longer break in the supervisor's own loop means that the machine was frozen or suspended.
_FROZEN_AFTER = 20.0


class Stall(TypedDict):
    at: float
    message: str
    certain: bool  # False if the job may be healthy, with steps that nothing shows


class Allowance(NamedTuple):
    since: float  # the time of the last sign of life
    idle: float  # how long an idle job may go without another; `busy` is for a busy job
    busy: float
    waking: float = 0  # for an idle job that still wakes up, if this is longer than `idle`


def allowance(
    evidence: Evidence, started: float, stall_after: float | None, after_error: bool
) -> Allowance:
    """Return how long the job may be silent. `after_error` says that its log ends in an error."""
    tracker, seen = evidence.tracker, evidence.seen
    arrivals = max(tracker.arrivals, seen.arrivals)
    stepping = arrivals > 0 and not evidence.finished and not seen.trainer_ended
    # A lone progress line may be a start-up message of a job whose steps have an unknown shape.
    by_progress = arrivals > 1 or (arrivals > 0 and (bool(stall_after) or evidence.finished))
    since = max(started, evidence.moved or 0, 0 if by_progress else tracker.last_output or 0)
    if stall_after:
        return Allowance(since, stall_after, max(stall_after, 0 if stepping else _COLD_BUSY))
    warm = stepping and arrivals >= _WARM_AFTER
    learned = max(_learned(pace, started, stepping) for pace in (tracker, seen))
    sparse = _until_a_sparse_line(evidence) if stepping and not seen.arrivals else 0
    idle = _WARM_IDLE if warm or after_error else _COLD_IDLE
    busy = _WARM_BUSY if warm and _steps_are_the_jobs_own(evidence) else _COLD_BUSY
    return Allowance(since, max(learned, idle), max(learned, busy, sparse), sparse)


def _learned(pace: Pace, started: float, stepping: bool) -> float:
    usual = 0.0
    if stepping and pace.arrivals >= _WARM_AFTER:
        usual = pace.median_gap
    elif stepping and pace.arrivals:
        usual = max([*pace.gaps, (pace.moved or started) - started])
    return max(_MEDIAN_GAP_FACTOR * usual, _LONGEST_PAUSE_FACTOR * pace.longest_pause)


def _until_a_sparse_line(evidence: Evidence) -> float:
    """Return the time for 100 steps, if the job has gone quiet just after its first few."""
    tracker = evidence.tracker
    quiet = (tracker.last_output or 0) <= (tracker.moved or 0) + _WARM_IDLE / 2
    if not (tracker.gaps and quiet and tracker.step and tracker.step <= _FIRST_STEPS):
        return 0
    left = (tracker.progress["total_steps"] or _STEPS_BETWEEN_LINES) - tracker.step
    return min(_COLD_BUSY, _STEPS_BETWEEN_LINES * tracker.median_gap) if left > 50 else 0


def _steps_are_the_jobs_own(evidence: Evidence) -> bool:
    """Whether the steps are more than optimizer calls, which RL makes in bursts, far apart."""
    return evidence.tracker.arrivals > 1 or evidence.seen.counter in ("logger", "framework")


def describe(evidence: Evidence, quiet: float, idle: bool) -> str:
    pace = evidence.seen if evidence.hook_leads else evidence.tracker
    if evidence.last_progress is None:
        text = f"no progress line yet, and no output for {duration(quiet)}"
    else:
        text = f"no progress for {duration(quiet)}"
        text += "" if pace.step is None else f" after step {pace.step}"
        if pace.gaps:
            usual = pace.median_gap
            text += f"; it used to come every {duration(usual) if usual >= 10 else f'{usual:.2g}s'}"
    return text + ("; the job uses no CPU" if idle else "")


class StallWatch:
    """Detect a stall. It samples the job's CPU use only after half of the allowance is gone."""

    def __init__(self, job: Callable[[], Iterable[Process]], started: float) -> None:
        self._job = job
        self.started = self._looked = started
        self._sample: tuple[float, float, float, int] | None = None
        self._idle = self._waking = False

    def check(self, evidence: Evidence, allowed: Allowance, now: float) -> Stall | None:
        if now - self._looked > _FROZEN_AFTER:
            self.started = now
        self._looked = now
        quiet = now - max(allowed.since, self.started)
        if quiet < allowed.idle / 2:
            self._sample, self._idle = None, False
            return None
        self._look(now, min(allowed.idle / 3, _MAX_WINDOW))
        if_idle = max(allowed.idle, allowed.waking if self._waking else 0)
        if quiet < (if_idle if self._idle else allowed.busy):
            return None
        silent = now - (evidence.tracker.last_output or 0) > quiet / 2
        if evidence.seen.trainer_ended:  # the steps say nothing of how a later stage behaves
            certain = self._idle and silent
        elif _steps_are_the_jobs_own(evidence):
            certain = self._idle or not evidence.finished
        elif evidence.seen.arrivals > 1:
            certain = silent  # nothing says when such a job has left its loop for other work
        else:
            certain = self._idle
        return {"at": now, "message": describe(evidence, quiet, self._idle), "certain": certain}

    def _look(self, now: float, window: float) -> None:
        if self._sample and now - self._sample[0] < window:
            return
        processes = list(self._job())
        usages = [process.usage() for process in processes]
        seconds, moved = sum(e[0] for e in usages), sum(e[1] for e in usages)
        moved += tcp_bytes(processes)
        wakes = sum(process.wake_ups() for process in processes)
        if self._sample:
            then, seconds_before, moved_before, wakes_before = self._sample
            self._waking = wakes != wakes_before
            self._idle = (
                abs(seconds - seconds_before) < _BUSY_CORES * (now - then)
                and abs(moved - moved_before) < _BUSY_BYTES_PER_S * (now - then)
                and not any(process.waits_for_a_device() for process in processes)
            )
        self._sample = (now, seconds, moved, wakes)
