"""What the supervisor knows about a run beyond its log. It is stored in supervision.json."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from ..common.messages import Finding, Startup
from .stalls import Stall


class Intervention(TypedDict):
    """The verdict that the supervisor acted on. It stands whatever the job prints afterwards."""

    state: Literal["degraded", "stalled", "queued"]
    findings: list[Finding]


class StartupTimes(TypedDict):
    """Where the time before an attempt's first step has gone."""

    activity: str | None
    since: float | None  # when that activity began; None once the job has stepped
    seconds: dict[str, float]  # of the activities before it


class LostGpu(TypedDict):
    message: str
    in_use: bool  # the lost card is known to be one of the run's


class _AddedKeys(TypedDict, total=False):
    """Keys that the supervisors of 0.2.0 do not write."""

    observed: dict[str, Any]  # the fields of `Observations`
    startup: StartupTimes
    log_replaced: bool  # the job writes to a file that no longer has the log's name
    lost_gpu: LostGpu | None
    warnings: list[Finding]  # the forecasts, and an nvidia-smi that hangs


class SupervisorState(_AddedKeys):
    attempt_started: float
    restarts: list[str]  # the finding id that caused each restart
    stall: Stall | None
    intervention: Intervention | None
    gave_up: str | None
    oom_kills: int  # in this attempt
    starved: bool
    full_disks: list[str]


def initial_state(started: float) -> SupervisorState:
    return {
        "attempt_started": started,
        "restarts": [],
        "stall": None,
        "intervention": None,
        "gave_up": None,
        "oom_kills": 0,
        "starved": False,
        "full_disks": [],
    }


def note_activity(state: SupervisorState, activity: str | None, now: float, stepped: bool) -> None:
    times = state["startup"]
    if times["since"] is not None and (stepped or activity != times["activity"]):
        times["seconds"] = _seconds_until(now, times)
        times["activity"], times["since"] = (None, None) if stepped else (activity, now)


def startup_of(state: SupervisorState, now: float | None, stepped: bool) -> Startup | None:
    """Return the start-up for a status. `now` is None if the run has ended at an unknown time."""
    if not (times := state.get("startup")):
        return None
    seconds = times["seconds"] if now is None else _seconds_until(now, times)
    return {
        "finished": stepped or times["since"] is None,
        "activity": None if stepped else times["activity"],
        "seconds": {name: round(spent, 1) for name, spent in seconds.items()},
    }


def _seconds_until(now: float, times: StartupTimes) -> dict[str, float]:
    seconds, name = dict(times["seconds"]), times["activity"] or "other"
    if times["since"] is not None:
        seconds[name] = seconds.get(name, 0) + max(0, now - times["since"])
    return seconds
