"""Decide a run's state and findings. The supervisor and every command use these functions."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Literal

from ..common.files import read_record
from ..common.messages import Finding, Progress, RunStatus, State
from ..logs.analyzer import LogAnalyzer
from ..logs.diagnosis import diagnose, is_degraded, open_errors
from ..logs.failures import as_warning, errors_in, finding
from ..logs.progress.tracker import no_progress
from ..logs.reader import RESTART_LINE
from ..store.queue import QueuedLaunch
from ..store.runs import Launch, Outcome, Run
from . import findings
from .stalls import Allowance, Stall, allowance, describe
from .supervisor_state import SupervisorState

# A running job gets a warning for an error that it has not recovered from in this time.
_WARN_AFTER = 10.0
# A dead supervisor records no stall, so commands report one themselves this much later.
_SUPERVISOR_GRACE = 30.0
# A run that exited 0 gets a warning for a traceback this close to the end of its log.
_LINES_AFTER_A_HIDDEN_EXCEPTION = 3

LiveState = Literal["running", "degraded", "stalled"]


def judge_run(
    run: Run,
    analyzer: LogAnalyzer,
    supervision: SupervisorState,
    outcome: Outcome | None,
    alive: bool,
) -> RunStatus:
    state: State
    if (not outcome and not alive) or (outcome and _ended_by_a_shutdown(run, outcome)):
        state, outcome = "lost", None
        found = diagnose(analyzer, run.record["python"])
        found = _errors_first([*found, findings.lost(run.rebooted())])
    elif outcome:
        state, found = _ended(run, analyzer, supervision, outcome)
    else:
        state, found = _live(run, analyzer, supervision)
    if state not in ("succeeded", "stopped"):
        found += findings.machine_warnings(found, supervision)
    found += findings.restart_findings(supervision)
    if failure := read_record(run.notify_path):
        found.append(finding("notify-failed", failure["message"]))

    stacks = run.saved_stacks() if any(f["id"] == "stalled" for f in found) else None
    ended = outcome["ended"] if outcome else time.time()
    progress = analyzer.tracker.progress.copy()
    if state != "running":
        progress["eta_seconds"] = None
    return {
        **_status(run, run.log(), state, found, progress),
        "exit_code": outcome["exit_code"] if outcome else None,
        "started": run.record["started"],
        "seconds": None if state == "lost" else ended - run.record["started"],
        "restarts": len(supervision["restarts"]),
        "stacks": stacks["processes"] if stacks else [],
        "failed_at": _failed_at(found, analyzer, supervision, outcome),
    }


def judge_queued(entry: QueuedLaunch) -> RunStatus:
    """Return the status of a launch that has not started."""
    state: State
    if ending := entry.record["ending"]:
        state, found = ending["state"], []
        if state == "failed":
            found = [finding("not-started", ending["message"], ending["hint"])]
    elif entry.waiting():
        state, found = "queued", [finding("waiting", f"it waits for {entry.record['waits_for']}")]
    else:
        message = "the process that held it in the queue is gone"
        state, found = "lost", [finding("lost", message, "queue it again")]
    return _status(entry, entry.workspace.log(entry.tag), state, found, no_progress())


def judge_log(log: Path, analyzer: LogAnalyzer) -> RunStatus:
    """Return the status of a log that belongs to no run."""
    degraded = is_degraded(analyzer)
    found = _while_running(analyzer, "python3", degraded)
    progress = analyzer.tracker.progress.copy()
    return _status(None, log, "degraded" if degraded else None, found, progress)


def live_state(analyzer: LogAnalyzer, stall: Stall | None) -> LiveState:
    """Return the state of a run whose job is alive."""
    if is_degraded(analyzer):
        return "degraded"
    return "stalled" if stall else "running"


def exit_state(analyzer: LogAnalyzer, exit_code: int | None) -> Literal["succeeded", "failed"]:
    """Return the state of a run whose command ended by itself."""
    return "failed" if exit_code or is_degraded(analyzer) else "succeeded"


def lasting_stall(allowed: Allowance, supervision: SupervisorState) -> Stall | None:
    """Return the stall that the supervisor recorded, unless the job has moved since."""
    stall = supervision["stall"]
    return stall if stall and allowed.since < stall["at"] else None


def allowance_of(run: Run, analyzer: LogAnalyzer, supervision: SupervisorState) -> Allowance:
    after_error = bool(analyzer.errors.found and open_errors(analyzer))
    # Most scripts print only on rank 0, so a silent member leaves stalls to the first member.
    if run.member and run.member["node_rank"] and analyzer.tracker.arrivals < 2 and not after_error:
        return Allowance(supervision["attempt_started"], math.inf, math.inf)
    stall_after = run.record.get("stall_after")
    return allowance(analyzer.tracker, supervision["attempt_started"], stall_after, after_error)


def _failed_at(
    found: list[Finding],
    analyzer: LogAnalyzer,
    supervision: SupervisorState,
    outcome: Outcome | None,
) -> float | None:
    """Return the time of the first sign of an error, if there is an error."""
    if not errors_in(found):
        return None
    times = [event["time"] for event in open_errors(analyzer, failed=True)]
    times += [outcome["ended"] if outcome else None]
    times += [analyzer.tracker.moved if supervision["stall"] else None]
    return min(filter(None, times), default=None)


def _live(
    run: Run, analyzer: LogAnalyzer, supervision: SupervisorState
) -> tuple[State, list[Finding]]:
    if intervention := supervision["intervention"]:
        return intervention["state"], list(intervention["findings"])
    stall = _stall(run, analyzer, supervision)
    state = live_state(analyzer, stall)
    found = _while_running(analyzer, run.record["python"], state != "running")
    if stall:
        found = _errors_first([*found, finding("stalled", stall["message"])])
    return state, found


def _while_running(analyzer: LogAnalyzer, python: str, broken: bool) -> list[Finding]:
    """Return a live job's findings. Errors are warnings until the job is known to be broken."""
    found = diagnose(analyzer, python, ended=False)
    if broken:
        return found
    times = [event["time"] or 0 for event in open_errors(analyzer)]
    stands = bool(times) and time.time() - min(times) > _WARN_AFTER
    return [as_warning(f) for f in found if stands or f["severity"] == "warning"]


def _stall(run: Run, analyzer: LogAnalyzer, supervision: SupervisorState) -> Stall | None:
    allowed = allowance_of(run, analyzer, supervision)
    if stall := lasting_stall(allowed, supervision):
        return stall
    if time.time() - allowed.since < allowed.busy + _SUPERVISOR_GRACE:
        return None
    message = describe(analyzer.tracker, allowed.busy, idle=False)
    return {"at": allowed.since + allowed.busy, "message": message, "certain": False}


def _ended(
    run: Run, analyzer: LogAnalyzer, supervision: SupervisorState, outcome: Outcome
) -> tuple[State, list[Finding]]:
    state: State = outcome["state"]
    if state == "succeeded":  # the log may say more now than when the supervisor last read it
        state = exit_state(analyzer, outcome["exit_code"])
    found = diagnose(analyzer, run.record["python"], failed=bool(outcome["exit_code"]))
    if intervention := supervision["intervention"]:
        found = [f for f in intervention["findings"] if f["id"] != "restarted"]
    elif outcome["exit_code"]:
        ending = analyzer.ending.rpartition(RESTART_LINE)[2]
        found = findings.explain_failure(found, outcome["exit_code"], supervision, ending)
    elif not is_degraded(analyzer):
        last = max((event["last_line"] for event in open_errors(analyzer)), default=0)
        hidden = analyzer.lines - last <= _LINES_AFTER_A_HIDDEN_EXCEPTION
        found = [
            as_warning(f)
            for f in found
            if f["id"] != "exception" or (hidden and f["message"] != "KeyboardInterrupt")
        ]
    if outcome["interrupted_by"]:
        found.append(findings.interrupted(outcome["interrupted_by"]))
    return state, found


def _ended_by_a_shutdown(run: Run, outcome: Outcome) -> bool:
    """Whether the run was stopped by the SIGTERM that a shutdown sends to every process."""
    return outcome["interrupted_by"] == "SIGTERM" and run.rebooted()


def _errors_first(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda one: one["severity"] != "error")


def _status(
    launch: Launch | None, log: Path, state: State | None, found: list[Finding], progress: Progress
) -> RunStatus:
    return {
        "run": launch.id if launch else None,
        "tag": launch.tag if launch else None,
        "state": state,
        "exit_code": None,
        "release": launch.spec["release"] if launch else None,
        "session": launch.session if launch else None,
        "log": str(log),
        "dir": str(launch.workspace.tag_folder(launch.tag)) if launch else None,
        "started": None,
        "seconds": None,
        "progress": progress,
        "findings": found,
        "restarts": 0,
        "stacks": [],
        "member": launch.member if launch else None,
        "clock": time.time(),
        "failed_at": None,
    }
