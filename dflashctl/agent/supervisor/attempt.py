"""One start of a run's command, and the exit code that stands for all of its processes."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress

from ..store.runs import Run
from ..system.environment import RUN_VARIABLE
from .handoff import Job

_CLEANUP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)
_CLEANUP_SECONDS = 5.0


class Attempt:
    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._job = run, job
        self.exit_code: int | None = None
        self.command_failed = False
        self._exited = 0.0
        self._output: os.stat_result | None = None
        self._command: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """Start the command. It writes to the log itself, so its output outlives the supervisor."""
        run, job = self._run, self._job
        folder = run.workspace.tag_folder(run.tag)
        env = {**job["env"], RUN_VARIABLE: run.id, "PWD": str(folder)}
        if job["hook"]:
            env["PYTHONPATH"] = ":".join(filter(None, [job["hook"], env.get("PYTHONPATH")]))
        try:
            with run.log().open("ab") as output:
                self._output = os.fstat(output.fileno())
                self._command = subprocess.Popen(
                    job["argv"],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=env,
                    start_new_session=True,
                )
        except (OSError, ValueError) as error:
            self.exit_code = 126
            with suppress(OSError):
                run.append_to_log(f"dflashctl: cannot start the command: {error}")

    def writes_to_the_log(self) -> bool:
        """Whether the job's output still reaches the log, which may have been replaced."""
        with suppress(OSError):
            return bool(self._output and os.path.samestat(self._output, self._run.log().stat()))
        return False

    def reap(self) -> bool:
        """Collect the children that have exited, and return whether any is left."""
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
                self.exit_code, self.command_failed = code, code != 0
                self._command.returncode, self._exited = code, time.monotonic()
            # After the command exits 0, the first background job that fails sets the exit code.
            elif self.exit_code == 0 and not self._ended_by_the_script(code):
                self.exit_code = code

    def _ended_by_the_script(self, code: int) -> bool:
        """Whether the script ended this process on exit, as `trap 'kill $(jobs -p)' EXIT` does."""
        return code - 128 in _CLEANUP_SIGNALS and time.monotonic() - self._exited < _CLEANUP_SECONDS
