"""Read a run's records, processes and log, and pass them to `verdict`."""

from __future__ import annotations

import os
import time
from pathlib import Path

from ..common.files import read_record
from ..common.messages import Finding, RunStatus
from ..logs.file_analyzer import SNAPSHOT_FORMAT, FileAnalyzer
from ..store.queue import QueuedLaunch
from ..store.runs import Run
from ..system.processes import all_processes
from ..system.resources import full_disks
from . import findings
from .supervisor_state import SupervisorState, initial_state
from .verdict import judge_log, judge_queued, judge_run

_RECHECK_SECONDS = 1.0


def status_of(one: Run | QueuedLaunch) -> RunStatus:
    if isinstance(one, QueuedLaunch) and not one.waiting():
        one = one.refreshed()  # it may have started a moment ago
    return Judge(one).status() if isinstance(one, Run) else judge_queued(one)


class Judge:
    """Judge a run now. It reads on from the supervisor's snapshot, so it is never out of date."""

    def __init__(
        self, run: Run | None, log: Path | None = None, pattern: str | None = None
    ) -> None:
        self.run = run
        self._log = log
        self._pattern = run.record.get("progress_pattern") if run else pattern
        self._supervision: SupervisorState | None = None
        self.analyzer = self._from_snapshot()
        self._elsewhere: list[Finding] = []
        self._next_look = 0.0

    def log(self) -> Path:
        path = self._log or (self.run and self.run.log())
        assert path, "a judge needs a run or a log"
        return path

    def status(self) -> RunStatus:
        run = self.run
        if not run:
            self.analyzer.catch_up()
            return judge_log(self.log(), self.analyzer)
        # The order matters: a supervisor records the outcome after the last line, then exits.
        outcome = run.outcome()
        alive = not outcome and run.alive()
        outcome = outcome or run.outcome()
        supervision = self._read_supervision(run)
        if alive:  # the supervisor cannot write a record on a full disk
            supervision["full_disks"] = full_disks(run.disks())
        self.analyzer.catch_up(final=bool(outcome) or not alive)

        status = judge_run(run, self.analyzer, supervision, outcome, alive)
        status["log"] = str(self.log())
        if status["member"] and status["failed_at"]:
            findings.add_rank(status["findings"], self.log())
        if alive and not run.supervisor() and not run.outcome():
            status["findings"].append(findings.unsupervised())
        if alive and not self._log and not self.analyzer.tracker.progressed:
            status["findings"] += self._output_elsewhere(run)
        return status

    def _from_snapshot(self) -> FileAnalyzer:
        snapshot = None
        if self.run and not self._log:
            snapshot = read_record(self.run.snapshot_path, SNAPSHOT_FORMAT)
        return FileAnalyzer(self.log, snapshot, self._pattern)

    def _read_supervision(self, run: Run) -> SupervisorState:
        supervision: SupervisorState = read_record(run.supervision_path) or initial_state(
            run.record["started"]
        )
        # A stall depends on when the supervisor saw each line, so reload its snapshot.
        stall, known = supervision["stall"], self._supervision
        if stall and not self._log and not (known and known["stall"] == stall):
            self.analyzer = self._from_snapshot()
        self._supervision = supervision
        return supervision

    def _output_elsewhere(self, run: Run) -> list[Finding]:
        """Warn if the job's Python sends its stderr to a file other than the log."""
        if time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _RECHECK_SECONDS
            log = os.path.realpath(self.log())
            pythons = [p for p in run.job(all_processes()) if p.name.startswith("python")]
            labels = {process.descriptor(2): process.label() for process in pythons}
            self._elsewhere = [
                findings.output_elsewhere(labels[path], path, run.tag)
                for path in sorted(labels)
                if path != log and os.path.isfile(path)
            ][:1]
        return self._elsewhere
