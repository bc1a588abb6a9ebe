"""Read a run's records, processes and log, and pass them to `verdict`."""

from __future__ import annotations

import time
from pathlib import Path

from ..common.files import read_record
from ..common.messages import ENDED_STATES, Finding, RunStatus
from ..logs.file_analyzer import SNAPSHOT_FORMAT, FileAnalyzer
from ..logs.missing_progress import SAMPLE_LENGTH, missing_progress
from ..logs.reader import LogReader
from ..store import formats
from ..store.queue import QueuedLaunch
from ..store.runs import SCRATCH_DISKS, Run
from ..store.tag_files import with_saved_verdict
from ..system.processes import all_processes
from ..system.resources import full_disks
from . import findings
from .evidence import Evidence
from .observations import Observations
from .supervisor_state import SupervisorState, initial_state
from .verdict import judge_log, judge_queued, judge_run

_RECHECK_SECONDS = 1.0
# What a command spends on the part of a log that the supervisor has not read yet.
_CPU_SECONDS = 0.5
_SUPERVISOR_TIMEOUT = 2.0
_NO_PROGRESS_AFTER = 120.0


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
        # The budget of each `status` for reading the log. Beyond it, only the log's end is read.
        self.cpu_seconds = _CPU_SECONDS
        self._log = log
        self._pattern = run.record.get("progress_pattern") if run else pattern
        self._supervision: SupervisorState | None = None
        self._load_snapshot()
        self.evidence = Evidence(self.analyzer, Observations())
        self._hints: list[Finding] = []
        self._next_look = 0.0

    def log(self) -> Path:
        path = self._log or (self.run and self.run.log())
        assert path, "a judge needs a run or a log"
        return path

    def status(self) -> RunStatus:
        if self.run:
            status = self._status_of(self.run)
        else:
            self._read_log(final=False)
            status = judge_log(self.log(), self.analyzer)
        if (last_known := self.analyzer.skipped_at) is not None:
            for found in status["findings"]:
                found["line"] = found["line"] if (found["line"] or 0) <= last_known else None
            status["findings"].append(findings.log_skipped())
        return with_saved_verdict(self.run, status) if self.run and not self._log else status

    def _status_of(self, run: Run) -> RunStatus:
        deadline = time.monotonic() + _SUPERVISOR_TIMEOUT
        while True:
            # The order matters: a supervisor records the outcome after the last line, then exits.
            outcome = run.outcome()
            alive = not outcome and run.alive()
            outcome = outcome or run.outcome()
            supervision = self._read_supervision(run)
            if self._log or not supervision.get("log_replaced"):
                self._read_log(final=bool(outcome) or not alive)
            seen = Observations.restore(supervision.get("observed", {}))
            if self._log:  # the supervisor has checked the tracebacks of another file
                seen.refuted = []
            self.evidence = Evidence(self.analyzer, seen)
            went_on = alive or (self.evidence.log_is_ahead and not seen.trainer_ended)
            if went_on and not run.supervisor() and not (alive and run.outcome()):
                seen.yield_to_the_log(self.analyzer.tracker.metrics)  # no more facts can arrive
            if not (alive and self._awaits_the_supervisor(run) and time.monotonic() < deadline):
                break
            time.sleep(0.02)
        if alive:  # the supervisor cannot write a record on a full disk
            supervision["full_disks"] = full_disks(run.disks())
            if set(supervision["full_disks"]) - set(SCRATCH_DISKS) or not run.supervisor():
                supervision["warnings"] = []  # nothing keeps them up to date

        status = judge_run(run, self.evidence, supervision, outcome, alive)
        status["log"] = str(self.log())
        if status["member"] and status["failed_at"]:
            findings.add_rank(status["findings"], self.log())
        if alive and not run.supervisor() and not run.outcome():
            status["findings"].append(findings.unsupervised())
        if not self._log and not self.evidence.progressed:
            status["findings"] += self._why_no_progress(run, status)
        return status

    def _awaits_the_supervisor(self, run: Run) -> bool:
        """Whether the log claims a dead thread, which the supervisor is about to check."""
        checks = run.reports_facts and not self._log and self.analyzer.skipped_at is None
        return checks and bool(self.evidence.unchecked_claims() and run.supervisor())

    def _load_snapshot(self) -> None:
        run, snapshot = self.run, None
        if run and not self._log:
            snapshot = read_record(run.snapshot_path, SNAPSHOT_FORMAT, formats.SNAPSHOT)
        clock = run.now if run else time.time
        self.analyzer = FileAnalyzer(self.log, snapshot, self._pattern, clock=clock)
        self.analyzer.trusts_restart_lines = not (run and run.reports_facts)

    def _read_log(self, final: bool) -> None:
        self.analyzer.catch_up(final, cpu_seconds=self.cpu_seconds)
        if self.analyzer.behind:
            self.analyzer.skip_backlog(final)

    def _read_supervision(self, run: Run) -> SupervisorState:
        first = initial_state(run.record["started"])
        stored = read_record(run.supervision_path, shape=formats.SUPERVISION)
        supervision: SupervisorState = stored or self._supervision or first
        known, self._supervision = self._supervision or first, supervision
        restarted = supervision["restarts"] != known["restarts"]
        if self._log:
            if restarted and run.reports_facts and known is not first:
                self.analyzer.begin_attempt()
        # Only the supervisor's snapshot has the start of a new attempt, the time of each line,
        # which a stall depends on, and the parts of the log that this reader cannot reach.
        elif (
            restarted
            or supervision["stall"] not in (None, known["stall"])
            or supervision.get("log_replaced")
            or self.analyzer.skipped_at is not None
        ):
            self._load_snapshot()
        return supervision

    def _why_no_progress(self, run: Run, status: RunStatus) -> list[Finding]:
        """Name a redirection of the job's output, and propose a pattern that fits the log."""
        ended = status["state"] in ENDED_STATES
        if ended or time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + _RECHECK_SECONDS
            files = {} if ended else findings.redirections(run.job(all_processes()), self.log())
            self._hints = [findings.output_elsewhere(files[f], f, run.tag) for f in [*files][:1]]
            late = (status["seconds"] or 0) > _NO_PROGRESS_AFTER and not ended
            if late or status["state"] in ("succeeded", "stopped", "stalled"):
                end = LogReader(self.log, max(0, self.analyzer.reader.offset - SAMPLE_LENGTH))
                text = "".join(end.read(end=self.analyzer.reader.offset))
                self._hints += missing_progress(text, always=late)
        return self._hints
