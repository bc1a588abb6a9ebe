"""Turn what a log and an exit code show into findings, each with its next step."""

from __future__ import annotations

import re
import shlex
import signal

from .logs.health import Crash, Snapshot
from .messages import Finding

_MISSING_MODULE = re.compile(r"No module named '?([\w.]+)")
# Module: the package that has it. No other name is guessed: a guess could be a stranger's package.
_PACKAGES = {name: name for name in ("numpy", "safetensors", "torch", "transformers")} | {
    "yaml": "pyyaml"
}
# A traceback further than this from the log's end is one that the program carried on from.
_LINES_AFTER_A_FATAL_EXCEPTION = 50
_LINES_AFTER_A_HIDDEN_EXCEPTION = 3


def dead_threads(seen: Snapshot, python: str) -> list[Finding]:
    return [_crash("thread-died", crash, python) for crash in seen["dead_threads"]]


def failure(seen: Snapshot, exit_code: int, python: str) -> list[Finding]:
    """Why a command exited with this code, unless a dead thread already says so."""
    crash = seen["last_exception"]
    if exit_code == 128 + signal.SIGKILL:
        advice = "if nobody killed it, it ran out of RAM: see `dmesg` on the host"
        return [_error("killed", "the job was ended by SIGKILL", advice)]
    if seen["dead_threads"]:
        return []
    if crash and seen["lines"] - crash["line"] < _LINES_AFTER_A_FATAL_EXCEPTION:
        return [_crash("exception", crash, python)]
    advice = "read the end of the log: dflashctl watch --once"
    if exit_code == 127:
        advice = (
            "a command was not found; Debian has no `python`, so write `python3`, "
            "or point `python` in hosts.yaml at a virtual environment"
        )
    return [_error("exit-code", f"the command exited with code {exit_code}", advice)]


def lost() -> Finding:
    return _error(
        "lost",
        "the run's processes are gone, and no outcome was recorded",
        "the host restarted or the supervisor was killed: read the log, and launch again",
    )


def hidden_crash(seen: Snapshot, python: str) -> list[Finding]:
    """A traceback at the end of a run that did not fail: in a checkpoint, or behind a script."""
    crash = seen["last_exception"]
    if not crash or seen["lines"] - crash["line"] > _LINES_AFTER_A_HIDDEN_EXCEPTION:
        return []
    if crash["exception"] == "KeyboardInterrupt":
        return []
    return [_warning(_crash("exception", crash, python))]


def interrupted(name: str) -> Finding:
    message = f"the run was stopped by {name} to its tmux pane, and not by dflashctl"
    advice = "if the start script restarts tmux itself, remove its tmux lines: `launch` does that"
    return _warning(_error("interrupted", message, advice))


def output_elsewhere(label: str, path: str, tag: str) -> Finding:
    message = f"{label} writes to {path}, so its progress and dead threads go unseen"
    watch = shlex.join(["dflashctl", "watch", "--tag", tag, "--log", path])
    return _warning(_error("output-elsewhere", message, f"remove the redirection, or run: {watch}"))


def unsupervised() -> Finding:
    message = "the supervisor is gone, so the job's exit code will not be recorded"
    advice = "the job goes on, and `watch` and `stop` still work"
    return _warning(_error("unsupervised", message, advice))


def _warning(finding: Finding) -> Finding:
    return {**finding, "severity": "warning"}


def _crash(kind: str, crash: Crash, python: str) -> Finding:
    message = crash["exception"] or "an exception ended the thread"
    advice = "read its traceback: dflashctl watch --once --grep Traceback"
    if missing := _MISSING_MODULE.search(message):
        package = _PACKAGES.get(missing[1])
        install = f"{shlex.quote(python)} -m pip install"
        advice = (
            f"install it on the host with: {install} {package}"
            if package
            else f"add it to `files` if it is yours; else, on the host: {install} PACKAGE"
        )
    finding = _error(kind, message, advice)
    finding["line"], finding["thread"] = crash["line"], crash["thread"]
    return finding


def _error(kind: str, message: str, advice: str) -> Finding:
    return {
        "id": kind,
        "severity": "error",
        "line": None,
        "thread": None,
        "message": message,
        "advice": advice,
    }
