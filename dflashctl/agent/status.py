"""The verdict on a run, from its records, its processes and its log."""

from __future__ import annotations

import os
import time
from pathlib import Path

from . import findings
from .context import Context
from .logs.health import Health
from .messages import Finding, RunQuery, RunStatus, State
from .processes import all_processes
from .runs import Run, latest_run
from .storage import read_record

_SECONDS_BETWEEN_LOOKS = 1.0


def status(context: Context, query: RunQuery) -> RunStatus:
    return Judge(latest_run(context.workspace, query["tag"])).status()


class Judge:
    """Reads on from the supervisor's last snapshot, so a verdict is never behind the log."""

    def __init__(self, run: Run | None, log: Path | None = None) -> None:
        self.run = run
        self._log = log
        snapshot = read_record(run.health_path) if run and not log else None
        self.health = Health(self.log, snapshot)
        self._elsewhere: list[Finding] = []
        self._next_look = 0.0

    def log(self) -> Path:
        path = self._log or (self.run and self.run.log())
        assert path, "a judge needs a run or a log"
        return path

    def status(self) -> RunStatus:
        run = self.run
        # In this order: a supervisor records the outcome before it exits, and after the last line.
        alive = not run or run.alive()
        outcome = run.outcome() if run else None
        self.health.catch_up(final=bool(outcome) or not alive)

        seen = self.health.seen
        python = run.record["python"] if run else "python3"
        found: list[Finding] = findings.dead_threads(seen, python)
        state: State | None = "degraded" if found else "running" if run else None
        if outcome:
            state = "failed" if found and outcome["state"] == "succeeded" else outcome["state"]
            if state == "failed" and outcome["exit_code"]:
                found += findings.failure(seen, outcome["exit_code"], python)
            elif state != "failed":
                found += findings.hidden_crash(seen, python)
            if outcome["interrupted_by"]:
                found.append(findings.interrupted(outcome["interrupted_by"]))
        elif not alive:
            state = "lost"
            found.append(findings.lost())
        elif run and not run.supervisor() and not run.outcome():
            found.append(findings.unsupervised())
        if run and state == "running" and not self._log and seen["first_progress"] is None:
            found += self._output_elsewhere(run)

        ended = outcome["ended"] if outcome else time.time()
        return {
            "run": run.id if run else None,
            "tag": run.tag if run else None,
            "state": state,
            "exit_code": outcome["exit_code"] if outcome else None,
            "release": run.record["release"] if run else None,
            "session": run.session if run else None,
            "log": str(self.log()),
            "dir": str(run.workspace.tag_folder(run.tag)) if run else None,
            "started": run.record["started"] if run else None,
            "seconds": ended - run.record["started"] if run and state != "lost" else None,
            "progress": seen["progress"],
            "findings": found,
        }

    def _output_elsewhere(self, run: Run) -> list[Finding]:
        """For a job with no progress yet, whose Python has its stderr in another file."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS
            log = os.path.realpath(self.log())
            pythons = [p for p in run.job(all_processes()) if p.name.startswith("python")]
            labels = {process.descriptor(2): process.label() for process in pythons}
            self._elsewhere = [
                findings.output_elsewhere(labels[path], path, run.tag)
                for path in sorted(labels)
                if path != log and os.path.isfile(path)
            ][:1]
        return self._elsewhere
