"""Every finding that dflashctl can report. docs/failures.md is generated from these tables."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

from ..common.messages import Finding
from .catalog.families import FAMILIES
from .catalog.known_errors import KNOWN_ERRORS
from .catalog.row import Failure as Failure

_warning = partial(Failure, role="warning")

IN_THE_LOG = (*KNOWN_ERRORS, *FAMILIES)

ON_THE_HOST = (
    Failure(
        "stalled",
        "No progress for longer than the run's pace allows.",
        "see where its threads wait: dflashctl stacks; if the pause is normal, set `stall_after`",
        restart="yes",
    ),
    Failure(
        "exit-code",
        "The command failed, and its log names no cause.",
        "read the end of the log: dflashctl watch --once",
        restart="progress",
        generic=True,
    ),
    Failure(
        "lost",
        "The run's processes are gone, and it did not end by itself or by `stop`.",
        "`dflashctl resume` starts again what a shutdown or a crash of the host lost",
    ),
    Failure(
        "not-started",
        "A queued launch failed its checks when its turn came.",
        "fix the cause, and launch again with --same-args",
    ),
    Failure(
        "unreachable",
        "A member of a group gave no answer. It is a warning while the others are well.",
        "run `dflashctl doctor` on that host",
    ),
    Failure(
        "member-gone",
        "Another member of the group has left the run for good, so this one's job was ended.",
        "see why with `dflashctl status` on the group, and launch it again with --same-args",
        from_peer=True,
    ),
    _warning(
        "memory-pressure",
        "The job's cgroup is so short of RAM that it slows down, or had a process killed.",
        "give the container more (pct set ID --memory MB), or use fewer workers",
        whole_run=True,
    ),
    _warning(
        "disk-filling",
        "At its rate of growth, a disk will be full before the run ends.",
        "free some space or enlarge the disk now, and have the job keep fewer checkpoints",
        whole_run=True,
    ),
    _warning(
        "gpu-memory-growing",
        "At its rate of growth, a GPU's memory will run out before the run ends.",
        "look for tensors that outlive their step, such as a loss kept without .item(); "
        "`dflashctl gpus` shows who else uses the GPU",
        whole_run=True,
    ),
    _warning(
        "gpu-unresponsive",
        "nvidia-smi hangs, as it does when the driver is stuck.",
        "look for Xid in `dmesg` on the machine with the GPUs; it may need a reboot",
        whole_run=True,
    ),
    _warning(
        "gpu-shared",
        "Something else holds one of the run's GPUs. Only `diagnose` looks.",
        "stop it, or pick other GPUs with --gpus; `dflashctl gpus` shows them all",
    ),
    _warning(
        "restarted",
        "The job was restarted, or waits to be.",
        "the log keeps each attempt: dflashctl watch --once --grep Traceback",
        whole_run=True,
        fails_launch=True,
    ),
    _warning(
        "resumed",
        "The run continues one that a shutdown or a crash of the host lost.",
        "the earlier log is kept under logs/",
        whole_run=True,
    ),
    _warning(
        "not-resumed",
        "`on_reboot: resume` did not start the run again.",
        "fix the cause, and run: dflashctl resume",
        whole_run=True,
    ),
    _warning("waiting", "The launch is queued.", "`dflashctl stop --queued` cancels it"),
    _warning(
        "runs-differ",
        "The members of a group are not all in one run.",
        "name a tag with --tag, or launch on the group again",
    ),
    _warning(
        "not-restarted",
        "`restarts` is set, and the supervisor gave up.",
        "fix the cause, and launch again with --same-args",
        whole_run=True,
    ),
    _warning(
        "notify-failed",
        "The `notify` command failed, or hung and was ended.",
        "correct `notify` in hosts.yaml; the next launch uses it",
        whole_run=True,
    ),
    _warning(
        "pattern-too-slow",
        "`progress_pattern` never finished on a line, and was dropped.",
        "remove nested repeats such as (a+)+ from it",
    ),
    _warning(
        "interrupted",
        "Something other than dflashctl stopped the run.",
        "if the start script restarts tmux itself, remove its tmux lines: `launch` does that",
        fails_launch=True,
    ),
    _warning(
        "output-elsewhere",
        "The job writes to a file of its own, so the log shows nothing.",
        "remove the redirection",
    ),
    _warning(
        "no-progress",
        "No step has been seen after two minutes, or the log's progress lines are not recognised.",
        "see what it is doing: dflashctl stacks; if it does train, set `progress_pattern`",
    ),
    _warning(
        "left-running",
        "The command finished its work, and processes that it started did not end with it.",
        "`dflashctl stop` ends them, and so does the next launch in this session",
        whole_run=True,
    ),
    _warning(
        "log-replaced",
        "The job writes to a file that no longer has the log's name. It is still judged.",
        "`watch` shows none of the new lines; to free a log's space, truncate it instead",
        whole_run=True,
    ),
    _warning(
        "log-skipped",
        "The log grew faster than it could be read, so the verdict leaves out a part of it.",
        "make the job print less; `dflashctl diagnose FILE` reads all of a log",
        whole_run=True,
    ),
    _warning(
        "unsupervised",
        "The supervisor is gone: no exit code, restart or notification will follow.",
        "the job keeps running, and `watch` and `stop` still work",
    ),
)

FAILURES = {failure.id: failure for failure in (*IN_THE_LOG, *ON_THE_HOST)}
_UNLISTED = Failure("", "", "")  # as in a record that a later version wrote


def finding(kind: str, message: str, advice: str | None = None) -> Finding:
    failure = FAILURES[kind]
    return {
        "id": kind,
        "severity": "warning" if failure.role == "warning" else "error",
        "line": None,
        "thread": None,
        "message": message,
        "advice": advice or failure.advice,
        "ranks": [],
        "count": 1,
        "evidence": evidence_of(kind),
    }


def observed(kind: str, message: str) -> Finding:
    """Return a finding that a log could state too, and that the kernel or a driver has stated."""
    return {**finding(kind, message), "evidence": "observed"}


def evidence_of(kind: str) -> Literal["observed", "log"]:
    """Return what a finding of this kind rests on, unless the hook or the kernel confirms it."""
    return "observed" if any(kind == failure.id for failure in ON_THE_HOST) else "log"


def as_warning(found: Finding) -> Finding:
    return {**found, "severity": "warning"}


def failure_of(found: Mapping[str, Any]) -> Failure:
    """Return the row of a finding or an error event, or a blank one if its id is not listed."""
    return FAILURES.get(found["id"], _UNLISTED)


def may_be_caught(found: Finding) -> bool:
    """Whether a healthy job may print this too: an error of the log with no specific id."""
    failure = failure_of(found)
    return failure in IN_THE_LOG and not failure.specific and failure.id != "thread-died"


def errors_in(findings: list[Finding]) -> list[Finding]:
    return [found for found in findings if found["severity"] == "error"]
