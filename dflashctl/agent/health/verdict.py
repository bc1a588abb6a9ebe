"""A run's state and findings. The supervisor and every command judge by this one function."""

from __future__ import annotations

import math
import time
from pathlib import Path

from ..common.files import read_record
from ..common.messages import ENDED_STATES, Finding, RunStatus, State
from ..logs.analyzer import RESTART_LINE, LogAnalyzer
from ..logs.diagnosis import as_warning, diagnose, finding, is_degraded, open_errors
from ..store.runs import Outcome, Run
from . import findings
from .stalls import Allowance, Stall, allowance, describe
from .supervisor_state import SupervisorState

# An error that the job has not got past for this long is worth a warning, while it still runs.
_WARN_AFTER = 10.0
# A supervisor that is gone, or cannot write, reports no stall. Readers call it this much later.
_SUPERVISOR_GRACE = 30.0
# A traceback this near the end of a run that did not fail: in a checkpoint, or behind a script.
_LINES_AFTER_A_HIDDEN_EXCEPTION = 3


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
        found = _errors_first([*_from_log(run, analyzer), findings.lost(run.rebooted())])
    elif outcome:
        state, found = _ended(run, analyzer, supervision, outcome)
    else:
        state, found = _live(run, analyzer, supervision)
    if state not in ("succeeded", "stopped"):
        found += findings.of_the_machine(found, supervision)
    found += findings.of_restarts(supervision)
    if failure := read_record(run.notify_path):
        found.append(finding("notify-failed", failure["message"]))

    stacks = run.saved_stacks() if any(f["id"] == "stalled" for f in found) else None
    ended = outcome["ended"] if outcome else time.time()
    progress = analyzer.tracker.progress.copy()
    if state != "running":
        progress["eta_seconds"] = None
    return {
        "run": run.id,
        "tag": run.tag,
        "state": state,
        "exit_code": outcome["exit_code"] if outcome else None,
        "release": run.record["release"],
        "session": run.session,
        "log": str(run.log()),
        "dir": str(run.workspace.tag_folder(run.tag)),
        "started": run.record["started"],
        "seconds": None if state == "lost" else ended - run.record["started"],
        "progress": progress,
        "findings": found,
        "restarts": len(supervision["restarts"]),
        "stacks": stacks["processes"] if stacks else [],
        "member": run.record.get("member"),
        "clock": time.time(),
        "failed_at": _failed_at(found, analyzer, supervision, outcome),
    }


def judge_log(log: Path, analyzer: LogAnalyzer) -> RunStatus:
    """For a file that belongs to no run."""
    degraded = is_degraded(analyzer)
    return {
        "run": None,
        "tag": None,
        "state": "degraded" if degraded else None,
        "exit_code": None,
        "release": None,
        "session": None,
        "log": str(log),
        "dir": None,
        "started": None,
        "seconds": None,
        "progress": analyzer.tracker.progress.copy(),
        "findings": _while_running(analyzer, "python3", degraded),
        "restarts": 0,
        "stacks": [],
        "member": None,
        "clock": time.time(),
        "failed_at": None,
    }


def allowance_of(run: Run, analyzer: LogAnalyzer, supervision: SupervisorState) -> Allowance:
    after_error = bool(analyzer.errors.found and open_errors(analyzer))
    member = run.record.get("member")
    # Most scripts print on rank 0 alone, so the first member keeps time for the silent ones.
    if member and member["node_rank"] and analyzer.tracker.arrivals < 2 and not after_error:
        return Allowance(supervision["attempt_started"], math.inf, math.inf)
    stall_after = run.record.get("stall_after")
    return allowance(analyzer.tracker, supervision["attempt_started"], stall_after, after_error)


def _failed_at(
    found: list[Finding],
    analyzer: LogAnalyzer,
    supervision: SupervisorState,
    outcome: Outcome | None,
) -> float | None:
    """When the first sign of an error was seen."""
    if not any(one["severity"] == "error" for one in found):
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
    degraded, stall = is_degraded(analyzer), _stall(run, analyzer, supervision)
    found = _while_running(analyzer, run.record["python"], degraded or bool(stall))
    if stall:
        found = _errors_first([*found, finding("stalled", stall["message"])])
    return "degraded" if degraded else "stalled" if stall else "running", found


def _while_running(analyzer: LogAnalyzer, python: str, broken: bool) -> list[Finding]:
    """Until the job is known to be broken, it may yet carry on from an error."""
    found = diagnose(analyzer, python, ended=False)
    if broken:
        return found
    times = [event["time"] or 0 for event in open_errors(analyzer)]
    stands = bool(times) and time.time() - min(times) > _WARN_AFTER
    return [as_warning(f) for f in found if stands or f["severity"] == "warning"]


def _stall(run: Run, analyzer: LogAnalyzer, supervision: SupervisorState) -> Stall | None:
    allowed, stall = allowance_of(run, analyzer, supervision), supervision["stall"]
    if stall and allowed.since < stall["at"]:
        return stall
    if time.time() - allowed.since < allowed.busy + _SUPERVISOR_GRACE:
        return None
    message = describe(analyzer.tracker, allowed.busy, idle=False)
    return {"at": allowed.since + allowed.busy, "message": message, "certain": False}


def _ended(
    run: Run, analyzer: LogAnalyzer, supervision: SupervisorState, outcome: Outcome
) -> tuple[State, list[Finding]]:
    state: State = outcome["state"]
    assert state in ENDED_STATES
    found = _from_log(run, analyzer, failed=bool(outcome["exit_code"]))
    if intervention := supervision["intervention"]:
        found = [f for f in intervention["findings"] if f["id"] != "restarted"]
    elif outcome["exit_code"]:
        ending = analyzer.ending.rpartition(RESTART_LINE)[2]
        found = findings.of_a_failure(found, outcome["exit_code"], supervision, ending)
    elif is_degraded(analyzer):
        state = "failed" if state == "succeeded" else state
    else:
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
    """A machine that shuts down sends SIGTERM to every process, the supervisor too."""
    return outcome["interrupted_by"] == "SIGTERM" and run.rebooted()


def _from_log(run: Run, analyzer: LogAnalyzer, failed: bool = False) -> list[Finding]:
    return diagnose(analyzer, run.record["python"], failed=failed)


def _errors_first(found: list[Finding]) -> list[Finding]:
    return sorted(found, key=lambda one: one["severity"] != "error")
