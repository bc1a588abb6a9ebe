"""The agent's long-lived mode, which tmux runs: own the job's processes and record how it ends."""

from __future__ import annotations

import ctypes
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from . import handoff
from .environment import RUN_VARIABLE
from .errors import HostError
from .logs.health import Health, Snapshot
from .runs import Outcome, Run
from .stop import STOP_NOTICE
from .storage import write_record
from .termination import terminate
from .text import redact
from .workspace import Workspace

_PR_SET_CHILD_SUBREAPER = 36
_POLL = 0.1
_SECONDS_BETWEEN_SNAPSHOTS = 2.0
_PANE_BYTES = 1 << 14
_POLITE_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)
_DISMISSAL_SECONDS = 5.0


def main() -> None:
    archive, _, run_id = sys.argv
    # Whatever loses its parent becomes our child, and so stays in sight.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals = _Signals()
    with handoff.connect(run_id) as channel:
        job: handoff.Job = channel.receive()
        run = Run.load(Workspace.of_agent(Path(archive)), run_id)
        assert run, "launch saves the record before it hands over the job"
        supervisor = Supervisor(run, job, signals)
        with suppress(OSError):
            channel.send("started")
    supervisor.supervise()


class _Signals:
    """SIGTERM, Ctrl-C in the pane and `tmux kill-session` all stop the job as `stop` would."""

    def __init__(self) -> None:
        self.stopping = False
        self.must_terminate = False
        self.interrupted_by: str | None = None
        for number in (STOP_NOTICE, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._handle)
        for number in (signal.SIGQUIT, signal.SIGTSTP):
            signal.signal(number, lambda *_: None)

    def _handle(self, number: int, _: object) -> None:
        if number != STOP_NOTICE and not self.stopping:
            self.must_terminate, self.interrupted_by = True, signal.Signals(number).name
        self.stopping = True


class Supervisor:
    def __init__(self, run: Run, job: handoff.Job, signals: _Signals) -> None:
        self._run, self._job, self._signals = run, job, signals
        log = run.log()
        self._health = Health(lambda: log, secrets=job["secrets"])
        self._saved: Snapshot | None = None
        self._saved_at = 0.0
        self._exit_code: int | None = None
        self._command_failed = False
        self._exited = 0.0
        self._command = None if signals.stopping else self._start(log)

    def supervise(self) -> None:
        """A run lasts until its last process ends, so a script may background its job."""
        with suppress(OSError):
            os.set_blocking(1, False)  # a pane that nobody drains must not hold us up
        while self._reap() and not self._failed():
            if self._signals.must_terminate:
                self._terminate()
            self._read_log()
            time.sleep(_POLL)
        self._read_log(final=True)
        with suppress(OSError):
            self._run.save_outcome(self._outcome())
        self._terminate()  # the workers that a failed command left, with their GPUs

    def _start(self, log: Path) -> subprocess.Popen[bytes] | None:
        """The job writes to the log itself, so its output outlives this process."""
        folder = self._run.workspace.tag_folder(self._run.tag)
        env = {**self._job["env"], RUN_VARIABLE: self._run.id, "PWD": str(folder)}
        with log.open("ab") as output:
            try:
                return subprocess.Popen(
                    self._job["argv"],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=env,
                    start_new_session=True,
                )
            except (OSError, ValueError) as error:
                output.write(f"dflashctl: cannot start the command: {error}\n".encode())
                self._exit_code = 126
                return None

    def _reap(self) -> bool:
        """Collect the children that have exited. Returns whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            code = os.waitstatus_to_exitcode(status)
            code = 128 - code if code < 0 else code
            if self._command and pid == self._command.pid:
                self._exit_code, self._command_failed = code, code != 0
                self._exited = time.monotonic()
            # Once the command has exited 0, the first failure of what it left speaks for the run.
            elif self._exit_code == 0 and not self._dismissed_by_the_script(code):
                self._exit_code = code

    def _dismissed_by_the_script(self, code: int) -> bool:
        """Such as a tensorboard that `trap 'kill $(jobs -p)' EXIT` ends."""
        return (
            code - 128 in _POLITE_SIGNALS and time.monotonic() - self._exited < _DISMISSAL_SECONDS
        )

    def _failed(self) -> bool:
        return self._command_failed and not self._signals.stopping

    def _terminate(self) -> None:
        self._signals.must_terminate = False
        with suppress(HostError):
            terminate(
                self._run.job, self._job["stop_timeout"], lambda text: self._show(text + "\n")
            )

    def _outcome(self) -> Outcome:
        outcome: Outcome = {
            "state": "succeeded",
            "exit_code": self._exit_code,
            "ended": time.time(),
            "interrupted_by": self._signals.interrupted_by,
        }
        if self._signals.stopping:
            # The signal's exit code is that of the bash around the job, and says nothing.
            outcome["state"], outcome["exit_code"] = "stopped", None
        elif self._exit_code or self._health.seen["dead_threads"]:
            outcome["state"] = "failed"
        return outcome

    def _read_log(self, final: bool = False) -> None:
        with suppress(OSError):  # a full disk must not end the supervision
            self._health.catch_up(final, self._show)
            if final or time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SNAPSHOTS:
                self._saved_at = time.monotonic()
                snapshot = self._health.snapshot()
                if snapshot and snapshot != self._saved:
                    write_record(self._run.health_path, snapshot)
                    self._saved = snapshot

    def _show(self, text: str) -> None:
        with suppress(OSError):
            os.write(1, redact(text, self._job["secrets"]).encode(errors="replace")[-_PANE_BYTES:])
