"""One start of a run's command, and the exit code that stands for all of its processes."""

from __future__ import annotations

import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from ..common.errors import DflashctlError
from ..common.secrets import learn
from ..hook.facts import SOCKET_VARIABLE
from ..store.runs import Run
from ..system.env_file import read_env_file
from ..system.environment import RUN_VARIABLE, with_src_layout
from ..system.surroundings import prepare_job
from .handoff import Job

_CLEANUP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGPIPE)
_CLEANUP_SECONDS = 5.0


class EnvFile:
    """Keep the job's variables in step with `env_file`, so that a restart gets a renewed token."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._known = self._read() or {}

    def read_again(self) -> None:
        env, known = self._job["env"], self._known
        self._known = self._read() or known
        env.update({n: v for n, v in self._known.items() if env.get(n) == known.get(n)})
        self._job["secrets"] += set(self._known.values()) - set(self._job["secrets"])
        learn(self._job["secrets"])

    def _read(self) -> dict[str, str] | None:
        with suppress(DflashctlError):  # then the job keeps the values that it had
            return read_env_file(Path(path)) if (path := self._job["env_file"]) else None
        return None


class Attempt:
    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._job = run, job
        self.command_code: int | None = None
        self.side_jobs: set[int] = set()  # the pids of background jobs whose failure is harmless
        self._failures: list[tuple[int, int]] = []  # the pid and exit code of background jobs
        self._exited = 0.0
        self._command: subprocess.Popen[bytes] | None = None

    @property
    def exit_code(self) -> int | None:
        """The command's exit code or, if that is 0, that of the first background job to fail."""
        codes = (code for pid, code in self._failures if pid not in self.side_jobs)
        return self.command_code or next(codes, self.command_code)

    def start(self, facts_socket: str) -> None:
        """Start the command. It writes to the log itself, so its output outlives the supervisor."""
        run, job = self._run, self._job
        folder = run.workspace.tag_folder(run.tag)
        env = {**with_src_layout(job["env"], folder), RUN_VARIABLE: run.id, "PWD": str(folder)}
        if job["hook"]:
            env["PYTHONPATH"] = ":".join(filter(None, [job["hook"], env.get("PYTHONPATH")]))
            env[SOCKET_VARIABLE] = facts_socket
        try:
            with run.log().open("ab") as output:
                self._command = subprocess.Popen(
                    job["argv"],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    cwd=folder,
                    env=env,
                    start_new_session=True,
                    preexec_fn=prepare_job,
                )
        except (OSError, ValueError) as error:
            self.command_code = 126
            with suppress(OSError):
                run.append_to_log(f"dflashctl: cannot start the command: {error}")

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
                self.command_code = self._command.returncode = code
                self._exited = time.monotonic()
            elif code and self.command_code == 0 and not self._ended_by_the_script(code):
                self._failures.append((pid, code))

    def _ended_by_the_script(self, code: int) -> bool:
        """Whether the script ended this process on exit, as `trap 'kill $(jobs -p)' EXIT` does."""
        return code - 128 in _CLEANUP_SIGNALS and time.monotonic() - self._exited < _CLEANUP_SECONDS
