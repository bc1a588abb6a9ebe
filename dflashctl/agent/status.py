"""The verdict on a run, from its records, its processes and its log."""

from __future__ import annotations

import time
from pathlib import Path

from . import findings
from .context import Context
from .logs.health import Health
from .messages import Finding, RunQuery, RunStatus, State
from .runs import Run, latest_run
from .storage import read_record


def status(context: Context, query: RunQuery) -> RunStatus:
    return Judge(latest_run(context.workspace, query["tag"])).status()


class Judge:
    """Reads on from the supervisor's last snapshot, so a verdict is never behind the log."""

    def __init__(self, run: Run | None, log: Path | None = None) -> None:
        self.run = run
        self._log = log
        snapshot = read_record(run.health_path) if run and not log else None
        self.health = Health(self.log, snapshot)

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
        elif not alive:
            state = "lost"
            found.append(findings.lost())
        elif run and not run.supervisor() and not run.outcome():
            found.append(findings.unsupervised())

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
