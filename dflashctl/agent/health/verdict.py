"""Decide a run's state and findings. The supervisor and every command use these functions."""

from __future__ import annotations

import math
import time
from pathlib import Path
from typing import Literal

from ..common.files import read_record
from ..common.messages import Finding, Progress, RunStatus, State
from ..common.placeholders import program_of
from ..logs.analyzer import LogAnalyzer
from ..logs.failures import as_warning, errors_in, evidence_of, finding, may_be_caught
from ..logs.progress.tracker import no_progress
from ..logs.reader import RESTART_LINE
from ..store import formats
from ..store.owners import stopped_by
from ..store.queue import QueuedLaunch
from ..store.runs import Launch, Outcome, Run
from . import findings
from .evidence import Evidence
from .machine import with_machine_findings
from .observations import Observations
from .stalls import Allowance, Stall, allowance, describe
from .supervisor_state import SupervisorState, startup_of

# A running job gets a warning for an error that it has not recovered from in this time.
_WARN_AFTER = 10.0
# A dead supervisor records no stall, so commands report one themselves this much later.
_SUPERVISOR_GRACE = 30.0
# A run that exited 0 gets a warning for a traceback this close to the end of its log.
_LINES_AFTER_A_HIDDEN_EXCEPTION = 3

LiveState = Literal["running", "degraded", "stalled"]


def judge_run(
    run: Run,
    evidence: Evidence,
    supervision: SupervisorState,
    outcome: Outcome | None,
    alive: bool,
) -> RunStatus:
    state: State
    if (not outcome and not alive) or (outcome and _ended_by_a_shutdown(run, outcome)):
        found = [f for f in evidence.findings(run.record["python"]) if not _answers_a_stop(f)]
        found = _errors_first([*found, *findings.lost(run, shut_down=bool(outcome))])
        state, outcome = "lost", None
    elif outcome:
        state, found = _ended(run, evidence, supervision, outcome)
    else:
        state, found = _live(run, evidence, supervision)
    found = with_machine_findings(found, supervision, state)
    found += findings.restart_findings(supervision)
    if resumed := run.record.get("resumes"):
        found.append(findings.resumed(resumed))
    if supervision.get("log_replaced"):
        found.append(findings.log_replaced())
    if failure := read_record(run.notify_path, shape=formats.NOTIFY):
        found.append(finding("notify-failed", failure["message"]))

    stacks = run.saved_stacks() if any(f["id"] == "stalled" for f in found) else None
    until = outcome["ended"] if outcome else None if state == "lost" else run.now()
    progress, stepped = evidence.progress, evidence.last_progress
    if state != "running":
        progress["eta_seconds"] = None
    return {
        **_status(run, run.log(), state, found, progress),
        "exit_code": outcome["exit_code"] if outcome else None,
        "started": run.record["started"],
        "seconds": None if until is None else until - run.record["started"],
        "metrics": evidence.metrics,
        "startup": startup_of(supervision, until, stepped is not None),
        "seconds_since_step": max(0, until - stepped)
        if until and stepped and not outcome
        else None,
        "restarts": len(supervision["restarts"]),
        "stacks": stacks["processes"] if stacks else [],
        "stopped_by": stopped_by(run) if state == "stopped" else None,
        "failed_at": _failed_at(found, evidence, supervision, outcome),
    }


def judge_queued(entry: QueuedLaunch) -> RunStatus:
    """Return the status of a launch that has not started."""
    state: State
    if ending := entry.record["ending"]:
        state, found = ending["state"], []
        if state == "failed":
            found = [finding("not-started", ending["message"], ending["hint"])]
    elif entry.waiting():
        advice = f"`dflashctl stop --queued --tag {entry.tag}` cancels it"
        message = f"it waits for {entry.record['waits_for']}"
        state, found = "queued", [finding("waiting", message, advice)]
    else:
        state, found = "lost", findings.lost(entry)
    status = _status(entry, entry.workspace.log(entry.tag), state, found, no_progress())
    return {**status, "stopped_by": ending.get("by") if ending else None}


def judge_log(log: Path, analyzer: LogAnalyzer) -> RunStatus:
    """Return the status of a log that belongs to no run."""
    evidence = Evidence(analyzer, Observations())
    found = _while_running(evidence, "python3", evidence.degraded, time.time())
    status = _status(None, log, "degraded" if evidence.degraded else None, found, evidence.progress)
    return {**status, "metrics": evidence.metrics}


def live_state(evidence: Evidence, stall: Stall | None) -> LiveState:
    """Return the state of a run whose job is alive."""
    if evidence.degraded:
        return "degraded"
    return "stalled" if stall else "running"


def may_be_stopped(evidence: Evidence, stall: Stall | None) -> bool:
    """Whether `on_unhealthy` may end a live job. Text alone is not enough while it progresses."""
    return evidence.proven_broken or bool(stall and stall["certain"])


def exit_state(evidence: Evidence, exit_code: int | None) -> Literal["succeeded", "failed"]:
    """Return the state of a run whose command ended by itself."""
    broken = evidence.degraded or evidence.diverged(ended=True)
    return "failed" if exit_code or broken else "succeeded"


def may_be_a_shutdown(outcome: Outcome) -> bool:
    """Without systemd, only the next boot tells a shutdown's SIGTERM from any other."""
    return outcome.get("shutdown", outcome["interrupted_by"] == "SIGTERM")


def lasting_stall(allowed: Allowance, supervision: SupervisorState) -> Stall | None:
    """Return the stall that the supervisor recorded, unless the job has moved since."""
    stall = supervision["stall"]
    return stall if stall and allowed.since < stall["at"] else None


def allowance_of(run: Run, evidence: Evidence, supervision: SupervisorState) -> Allowance:
    after_error = bool(evidence.analyzer.errors.found and evidence.open_errors())
    # Most scripts print only on rank 0, so a silent member leaves stalls to the first member.
    silent = max(evidence.tracker.arrivals, evidence.seen.arrivals) < 2
    if run.member and run.member["node_rank"] and silent and not after_error:
        return Allowance(supervision["attempt_started"], math.inf, math.inf)
    stall_after = run.record.get("stall_after")
    return allowance(evidence, supervision["attempt_started"], stall_after, after_error)


def _failed_at(
    found: list[Finding], evidence: Evidence, supervision: SupervisorState, outcome: Outcome | None
) -> float | None:
    """Return the time of the first sign of an error, if there is an error."""
    if not errors_in(found):
        return None
    times = [event["time"] for event in evidence.open_errors(failed=True)]
    times += [outcome["ended"] if outcome else None]
    times += [evidence.moved if supervision["stall"] else None]
    return min(filter(None, times), default=None)


def _live(
    run: Run, evidence: Evidence, supervision: SupervisorState
) -> tuple[State, list[Finding]]:
    if intervention := supervision["intervention"]:
        return intervention["state"], _stored(intervention["findings"])
    stall = _stall(run, evidence, supervision)
    state = live_state(evidence, stall)
    found = _while_running(evidence, run.record["python"], state != "running", run.now())
    if stall:
        found = _errors_first([*found, finding("stalled", stall["message"])])
    return state, found


def _while_running(evidence: Evidence, python: str, broken: bool, now: float) -> list[Finding]:
    """Return a live job's findings. Errors are warnings until the job is known to be broken."""
    found = evidence.findings(python, ended=False)
    if broken:
        return found
    times = [event["time"] or 0 for event in evidence.open_errors()]
    stands = bool(times) and now - min(times) > _WARN_AFTER
    return [as_warning(f) for f in found if stands or f["severity"] == "warning"]


def _stall(run: Run, evidence: Evidence, supervision: SupervisorState) -> Stall | None:
    allowed = allowance_of(run, evidence, supervision)
    if stall := lasting_stall(allowed, supervision):
        return stall
    if run.now() - allowed.since < allowed.busy + _SUPERVISOR_GRACE:
        return None
    message = describe(evidence, allowed.busy, idle=False)
    return {"at": allowed.since + allowed.busy, "message": message, "certain": False}


def _ended(
    run: Run, evidence: Evidence, supervision: SupervisorState, outcome: Outcome
) -> tuple[State, list[Finding]]:
    state: State = outcome["state"]
    if state == "succeeded":  # the log may say more now than when the supervisor last read it
        state = exit_state(evidence, outcome["exit_code"])
    # A script goes on, and may exit 0, after its Python has crashed.
    crashed = state == "succeeded" and evidence.ended_in_a_crash
    found = evidence.findings(run.record["python"], failed=bool(outcome["exit_code"]) or crashed)
    if intervention := supervision["intervention"]:
        found = [f for f in _stored(intervention["findings"]) if f["id"] != "restarted"]
    elif outcome["exit_code"]:
        ending = evidence.analyzer.ending.rpartition(RESTART_LINE)[2]
        found = findings.explain_failure(found, outcome["exit_code"], supervision, ending)
    elif state != "failed" and not evidence.degraded:
        last = max((event["last_line"] for event in evidence.open_errors()), default=0)
        hidden = crashed or evidence.analyzer.lines - last <= _LINES_AFTER_A_HIDDEN_EXCEPTION
        found = [
            as_warning(f)
            for f in found
            if not may_be_caught(f) or (hidden and not _answers_a_stop(f))
        ]
    if labels := outcome.get("left_running"):
        found.append(findings.left_running(labels))
    if outcome["interrupted_by"] == "SIGTERM":  # which earlier versions recorded as `stopped`
        state, found = (
            "failed",
            [findings.terminated(), *(f for f in found if not _answers_a_stop(f))],
        )
    elif outcome["interrupted_by"]:
        found.append(findings.interrupted(outcome["interrupted_by"]))
    return state, found


def _answers_a_stop(found: Finding) -> bool:
    return found["id"] == "terminated" or found["message"] == "KeyboardInterrupt"


def _stored(found: list[Finding]) -> list[Finding]:
    """Return saved findings with all of today's keys. Those of 0.2.0 lack `evidence`."""
    return [{**one, "evidence": one.get("evidence") or evidence_of(one["id"])} for one in found]


def _ended_by_a_shutdown(run: Run, outcome: Outcome) -> bool:
    return outcome.get("shutdown") or (may_be_a_shutdown(outcome) and run.rebooted())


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
        "metrics": {},
        "startup": None,
        "seconds_since_step": None,
        "findings": found,
        "restarts": 0,
        "stacks": [],
        "member": launch.member if launch else None,
        **program_of(launch.spec if launch else None),
        "gpu_ids": launch.gpu_ids if launch else None,
        "owner": launch.owner if launch else None,
        "stopped_by": None,
        "removed": False,
        "clock": time.time(),
        "failed_at": None,
    }
