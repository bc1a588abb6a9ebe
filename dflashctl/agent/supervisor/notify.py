"""Run the user's `notify` command on each verdict, isolated from the run.

The commands are started by a process that is no descendant of the supervisor and carries no run's
id. So the run never waits for them, and stopping the run does not cut the last one short.
"""

from __future__ import annotations

import json
import os
import select
import shutil
import signal
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from ..common.files import write_record
from ..common.messages import RunStatus
from ..common.redaction import redact_all
from ..common.status_text import after_state
from ..common.text import duration, redact
from ..logs.finding_text import paragraphs
from ..store.runs import Run
from ..system.detached import fork_detached
from .handoff import Job

_TIMEOUT = 30.0
# Notifications are sent in order, unless one takes longer than this.
_ORDER_TIMEOUT = 2.0
_KEPT_OUTPUT = 300


class Notifier:
    def __init__(self, run: Run, job: Job) -> None:
        """Fork the notifying process. Call this before the supervisor becomes a subreaper."""
        self._run, self._job = run, job
        self._pipe = self._start() if job["policy"]["notify"] else None

    def send(self, status: RunStatus) -> None:
        if self._pipe is None:
            return
        with suppress(OSError), open(self._pipe, "wb", closefd=False) as pipe:
            pipe.write(as_notice(self._job["policy"]["host"], status))

    def finish(self) -> None:
        """Wait until every notification is delivered, as a host that is going down must."""
        if self._pipe is not None:
            os.close(self._pipe)
            self._pipe = None
            select.select([self._done], [], [], _TIMEOUT)

    def _start(self) -> int:
        reading, writing = os.pipe()
        self._done, held = os.pipe()
        fork_detached(self._serve, reading, held)
        os.close(reading)
        os.close(held)
        return writing

    def _serve(self) -> None:
        threads: list[threading.Thread] = []
        with open(0, "rb") as verdicts:
            for verdict in verdicts:
                threads = [thread for thread in threads if thread.is_alive()]
                threads.append(threading.Thread(target=self._deliver, args=(verdict,)))
                threads[-1].start()
                threads[-1].join(_ORDER_TIMEOUT)
        for thread in threads:
            thread.join()

    def _deliver(self, notice: bytes) -> None:
        job, run = self._job, self._run
        folder = run.workspace.tag_folder(run.tag)
        problem = deliver(notice, job["policy"]["notify"] or "", folder, job["env"], job["secrets"])
        with suppress(OSError):
            if problem:
                write_record(run.notify_path, {"message": f"`notify` {problem}"})
            else:
                run.notify_path.unlink(missing_ok=True)


def as_notice(host: str, status: RunStatus) -> bytes:
    """Return the line of JSON that the command reads."""
    status = redact_all(status)
    return json.dumps({"host": host, **status, "text": _as_text(host, status)}).encode() + b"\n"


def deliver(
    notice: bytes, script: str, folder: Path, env: dict[str, str], secrets: list[str]
) -> str | None:
    """Run the command with the notice on stdin, and return what went wrong, if anything."""
    # Use a file, since a background job of the command would hold a pipe open.
    try:
        output = _scratch_file()
        command = subprocess.Popen(
            [shutil.which("bash") or "/bin/bash", "-o", "pipefail", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=output,
            cwd=folder,
            env=env,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return f"did not start: {error}"
    with output:
        try:
            command.communicate(notice, _TIMEOUT)
        except subprocess.TimeoutExpired:
            os.killpg(command.pid, signal.SIGKILL)
            command.wait(_TIMEOUT)
            return f"gave no answer in {duration(_TIMEOUT)}, and was ended"
        if not command.returncode:
            return None
        output.seek(0)
        detail = redact(output.read(1 << 20).decode(errors="replace"), secrets)
    detail = " ".join(detail.split())[-_KEPT_OUTPUT:]
    return f"exited with code {command.returncode}" + (f": {detail}" if detail else "")


def _scratch_file() -> IO[bytes]:
    """Open a temporary file, in memory if possible, since the disk may be full."""
    if hasattr(os, "memfd_create"):
        return open(os.memfd_create("notify"), "w+b")
    return tempfile.TemporaryFile()


def _as_text(host: str, status: RunStatus) -> str:
    lines = [f"{status['tag']} on {host}: {status['state']}{after_state(status)}"]
    for severity, title, message, advice in paragraphs(status["findings"]):
        lines += [f"{severity}: {title}{message}", f"  {advice}"]
    return "\n".join(lines)
