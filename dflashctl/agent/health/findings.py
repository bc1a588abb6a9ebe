"""The findings that come from a run's exit code, its machine and its supervisor."""

from __future__ import annotations

import os
import re
import shlex
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ..common.messages import Finding
from ..common.text import count, some
from ..logs.failures import (
    FAILURES,
    errors_in,
    failure_of,
    finding,
    may_be_caught,
    observed,
)
from ..logs.reader import RESTART_LINE
from ..store import unfinished
from ..store.runs import SCRATCH_DISKS, Launch, Run, number_of
from ..system.processes import Process
from ..system.systemd import this_boot
from .machine import full_disk
from .supervisor_state import SupervisorState

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")
_ERROR_WORDS = re.compile(r"\b(?:error|fatal|failed|cannot|can't|not found|denied|no such)\b", re.I)
_LAST_LINES = 5
_ROOT_CAUSE = re.compile(rb"Root Cause \(first observed failure\):.{0,400}?rank +: (\d+) ", re.S)
_REPORT_BYTES = 1 << 16


def explain_failure(
    found: list[Finding], exit_code: int, supervision: SupervisorState, ending: str = ""
) -> list[Finding]:
    """Combine the log's findings about a failed command with its exit code and OOM kills."""
    name, kills = _signal_name(exit_code), supervision["oom_kills"]
    errors = errors_in(found)
    warnings = [f for f in found if f["severity"] != "error"]
    explained = any(failure_of(f).role != "follows" for f in errors)
    if name == "SIGKILL" and not _has(errors, "killed"):
        killed = observed("killed", "the job was ended by SIGKILL")
        # A signal gives no traceback, so an unknown exception before it is not what ended the job.
        errors = [f for f in errors if not may_be_caught(f)] + [killed]
    elif name in _CRASHES and not _has(errors, "crashed"):
        errors.append(observed("crashed", f"the job was ended by {name}"))
    elif kills and not explained and not _has(errors, "killed"):
        errors.insert(0, observed("killed", "a process of the job is gone"))
    elif name == "SIGTERM" and not errors:
        errors = [terminated()]
    for killed in (f for f in errors if f["id"] == "killed" and kills):
        killed["message"] += f"; the cgroup counted {count(kills, 'OOM kill')}"
        killed["evidence"] = "observed"
        killed["advice"] = "it ran out of RAM: " + FAILURES["memory-pressure"].advice
    # A traceback cannot be written to a disk that is full.
    if all(failure_of(f).generic and ": " not in f["message"] for f in errors):
        of_the_log = [f for f in supervision["full_disks"] if f not in SCRATCH_DISKS]
        errors = [*map(full_disk, of_the_log[:1]), *errors]
    return (errors or [_exit_code(exit_code, name, ending)]) + warnings


def restart_findings(supervision: SupervisorState) -> list[Finding]:
    notes = []
    if causes := supervision["restarts"]:
        message = f"restarted {count(len(causes), 'time')}, the last after {causes[-1]}"
        notes.append(finding("restarted", message))
    if supervision["gave_up"]:
        notes.append(finding("not-restarted", supervision["gave_up"]))
    return notes


def add_rank(found: list[Finding], log: Path) -> None:
    """Read the failed rank from torchrun's closing report. A killed worker prints nothing."""
    if found and not found[0]["ranks"]:
        with suppress(OSError), log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _REPORT_BYTES))
            attempt = file.read(_REPORT_BYTES).rpartition(RESTART_LINE.encode())[2]
            found[0]["ranks"] = [int(rank) for rank in _ROOT_CAUSE.findall(attempt)[-1:]]


def lost(one: Launch, shut_down: bool = False) -> list[Finding]:
    """Say how a run or a queued launch was lost, and why the host has not resumed it."""
    ticket = unfinished.load(one.workspace, one.id)
    if isinstance(one, Run):
        rebooted, gone = one.rebooted(), "the run's processes are gone, and no outcome was recorded"
    else:
        rebooted = bool(ticket and ticket["boot"] != this_boot())
        gone = "the process that held it in the queue is gone"
    if shut_down and rebooted:
        message = "a shutdown ended the run, and the host has restarted since"
    elif shut_down:
        message = "the host is shutting down"
    else:
        message = "the host has restarted, and left no record of its end" if rebooted else gone
    when = "once it is up again, " if shut_down and not rebooted else ""
    advice = f"{when}`dflashctl resume {one.tag}` continues from what the job has saved"
    automatic = ticket and ticket["request"].get("on_reboot") == "resume" and not ticket["refusal"]
    if automatic and (shut_down or rebooted) and not one.member:
        advice = f"the host resumes it at boot; if that does not happen: dflashctl resume {one.tag}"
    found = [finding("lost", message, advice)]
    if ticket and ticket["refusal"]:
        found.append(finding("not-resumed", ticket["refusal"]))
    return found


def resumed(run_id: str) -> Finding:
    return finding("resumed", f"it continues run {number_of(run_id)}, which was lost")


def terminated() -> Finding:
    return observed("terminated", "the job was ended by a SIGTERM that dflashctl did not send")


def interrupted(name: str) -> Finding:
    message = f"the run was stopped by {name} to its tmux pane, and not by dflashctl"
    return finding("interrupted", message)


def redirections(job: Iterable[Process], log: Path) -> dict[str, str]:
    """Return each file but the log that a Python of the job prints to, with that Python's label."""
    own = os.path.realpath(log)
    labels = {p.descriptor(n): p.label() for p in job if p.is_python for n in (1, 2)}
    return {path: labels[path] for path in sorted(labels) if path != own and os.path.isfile(path)}


def output_elsewhere(label: str, path: str, tag: str) -> Finding:
    message = f"{label} writes to {path}, so what it prints goes unseen"
    watch = shlex.join(["dflashctl", "watch", "--tag", tag, "--log", path])
    return finding("output-elsewhere", message, f"remove the redirection, or run: {watch}")


def unsupervised() -> Finding:
    message = "the supervisor is gone, so the job's exit code will not be recorded"
    return finding("unsupervised", message)


def left_running(labels: list[str]) -> Finding:
    return finding("left-running", f"the command ended, and left running: {some(labels)}")


def log_replaced() -> Finding:
    message = "the log was renamed, replaced or removed, and the job's output goes to the old file"
    return finding("log-replaced", message)


def log_skipped() -> Finding:
    return finding("log-skipped", "the log grew too fast, so this verdict leaves out a part of it")


def _has(findings: list[Finding], kind: str) -> bool:
    return any(found["id"] == kind for found in findings)


def _signal_name(exit_code: int) -> str | None:
    with suppress(ValueError):
        return signal.Signals(exit_code - 128).name
    return None


def _exit_code(exit_code: int, signal_name: str | None, ending: str) -> Finding:
    advice = None
    if exit_code == 127 and "\\r" in ending[-1000:]:
        advice = "a script's lines end in CRLF, which breaks its #! line: save it with LF"
    elif exit_code == 127 and re.search(r"\xa0|\\302\\240", ending[-1000:]):
        advice = "the command contains a no-break space, as pasted text does: retype its spaces"
    elif exit_code == 127:
        advice = (
            "a command was not found; Debian has no `python`, so write `python3`, "
            "or point `python` in hosts.yaml at a virtual environment"
        )
    after = f", which stands for {signal_name}" if signal_name else ""
    if complaints := list(filter(_ERROR_WORDS.search, ending.splitlines()[-_LAST_LINES:])):
        after += f", saying: {complaints[-1].strip()}"
    return finding("exit-code", f"the command exited with code {exit_code}{after}", advice)
