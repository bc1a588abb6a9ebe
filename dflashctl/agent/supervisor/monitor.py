"""The supervisor's monitoring: read the facts and the log, sample the machine, and save state."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..common.errors import UsageError
from ..common.files import write_record
from ..common.messages import Curves, RunStatus
from ..common.text import redact
from ..health.evidence import Evidence
from ..health.findings import redirections
from ..health.ranking import save_extremes
from ..health.stacks import take_stacks
from ..health.stalls import StallWatch
from ..health.supervisor_state import initial_state, note_activity
from ..health.verdict import allowance_of, judge_run, lasting_stall
from ..logs.file_analyzer import SNAPSHOT_FORMAT, FileAnalyzer
from ..logs.progress.curves import CurveReader
from ..logs.progress.extremes import Extremes, ExtremesReader
from ..store.curves import POINTS, CurvesRecord
from ..store.runs import Outcome, Run
from ..system.processes import Process, all_processes
from .handoff import Job
from .machine_watch import MachineWatch
from .observer import Observer

_SECONDS_BETWEEN_SNAPSHOTS = 2.0
# Commands learn the hook's step and the job's activity only from the saved state.
_SECONDS_BETWEEN_STATES = 0.5
_SECONDS_BETWEEN_REDIRECTION_CHECKS = 5.0
_CPU_SECONDS_FOR_ONE_READ = 0.2
# Saving curves and reading every line for the extremes each take at most this share of a core.
_SHARE_FOR_CURVES = 0.01
_SECONDS_BETWEEN_EXTREMES = 10.0
_CPU_SECONDS_FOR_EXTREMES = 0.05
_PANE_BYTES = 1 << 14


class Monitor:
    def __init__(self, run: Run, job: Job) -> None:
        """Call this before the supervisor becomes a subreaper."""
        self._run, self._job = run, job
        self._machine = MachineWatch(run, job)
        self._log_path = run.log()
        self._log_descriptor: int | None = None
        self.open_log()
        pattern = job["policy"]["progress_pattern"]
        self.analyzer = FileAnalyzer(self._log, None, pattern, job["secrets"], run.now)
        self.analyzer.trusts_restart_lines = False
        self._extremes = ExtremesReader(self._log, pattern, None, job["secrets"])
        self.observer = Observer(job["secrets"])
        self._written: dict[Path, str] = {}
        self._due: dict[str, float] = {}
        self._hooked_up_to = 0  # the log's size when a process with the hook last ran
        self._begin([])

    @property
    def evidence(self) -> Evidence:
        return Evidence(self.analyzer, self.observer.seen)

    def job(self) -> set[Process]:
        return self._run.job(all_processes())

    def open_log(self) -> None:
        """Hold the file that the job will write to, so that renaming it hides nothing."""
        with suppress(OSError):
            descriptor = os.open(self._log_path, os.O_RDONLY | os.O_CREAT, 0o666)
            if self._log_descriptor is not None:
                os.close(self._log_descriptor)
            self._log_descriptor = descriptor

    def begin_attempt(self, cause: str) -> None:
        self.analyzer.begin_attempt()
        self.observer.begin_attempt()
        self._begin([*self.supervision["restarts"], cause])

    def look(self, final: bool = False) -> None:
        """Take in what is new. With a long backlog, `analyzer.behind` is true afterwards."""
        analyzer, seen, now = self.analyzer, self.observer.seen, self._run.now()
        offset, moved, deaths = analyzer.reader.offset, analyzer.tracker.moved, seen.deaths[-1:]
        has_stepped = self.evidence.last_progress is not None
        # The hook reports a death before it prints it, so the facts are read after the log.
        with suppress(OSError):  # a log that cannot be read must not end the supervision
            analyzer.catch_up(final, self.show, _CPU_SECONDS_FOR_ONE_READ)
        if self.observer.look(now, has_stepped):
            self._hooked_up_to = analyzer.reader.size()
        self.observer.revise(self.evidence)
        if analyzer.tracker.moved != moved and seen.arrivals:
            seen.move(now)  # an evaluation that the log shows is no pause
        if claims := self.evidence.unchecked_claims():
            self.observer.check_claims(claims, self.job(), offset < self._hooked_up_to)
        stepped = self.evidence.last_progress is not None
        note_activity(self.supervision, self.observer.activity, now, stepped)

        self._machine.look(self.evidence, final)
        if claims or seen.deaths[-1:] != deaths or self._is_due("state", _SECONDS_BETWEEN_STATES):
            self._save_state()
        if self._is_due("snapshot", _SECONDS_BETWEEN_SNAPSHOTS):
            self.save()
        if self.observer.curves.changed and self._is_due("curves", _SECONDS_BETWEEN_SNAPSHOTS):
            began = time.process_time()
            self._save_curves(None)
            self._due["curves"] += (time.process_time() - began) / _SHARE_FOR_CURVES
        unread = self._extremes.reader.offset != analyzer.reader.offset
        if unread and not analyzer.behind and self._is_due("extremes", _SECONDS_BETWEEN_EXTREMES):
            began = time.process_time()
            self._read_extremes(final=False)
            self._due["extremes"] += (time.process_time() - began) / _SHARE_FOR_CURVES

    def check_for_a_stall(self) -> None:
        supervision, evidence = self.supervision, self.evidence
        allowed = allowance_of(self._run, evidence, supervision)
        unseen = evidence.tracker.arrivals < 2 and not evidence.seen.arrivals
        if unseen:
            self._look_elsewhere(allowed.since, allowed.idle)
        lasting = lasting_stall(allowed, supervision)
        if lasting and lasting["certain"]:
            return
        stall = self._stalls.check(evidence, allowed, self._run.now())
        if stall and stall["certain"] and unseen:
            if self._is_due("redirections", _SECONDS_BETWEEN_REDIRECTION_CHECKS):
                self._redirected = bool(redirections(self.job(), self._log()))
            stall["certain"] = not self._redirected
        if lasting and not (stall and stall["certain"]):
            return
        if stall:
            self.save_stacks()  # first, so that they are there when the state reads `stalled`
        if stall != supervision["stall"]:
            supervision["stall"] = stall
            self.save()

    def has_a_new_warning(self) -> bool:
        """Whether the machine has given a warning that no notice has carried yet."""
        return self._machine.take_news()

    def check_the_gpus(self, cancelled: Callable[[], bool]) -> None:
        self._machine.check_the_gpus(cancelled)

    def verdict(self, outcome: Outcome | None = None) -> RunStatus:
        return judge_run(self._run, self.evidence, self.supervision, outcome, alive=not outcome)

    def save_stacks(self) -> None:
        with suppress(OSError):
            write_record(self._run.stacks_path, take_stacks(self._run, self._job["place"]))

    def save(self) -> None:
        self._write(self._run.snapshot_path, self.analyzer.snapshot(), SNAPSHOT_FORMAT)
        self._save_state()

    def save_hook_curves(self) -> None:
        if self.observer.curves.changed:
            self._save_curves(None)

    def save_all_curves(self) -> None:
        """Keep the log's curves with the run, which has ended."""
        pattern, secrets = self._job["policy"]["progress_pattern"], self._job["secrets"]
        reader = CurveReader(self._log, pattern, POINTS, secrets)
        with suppress(OSError, UsageError):
            if self.evidence.progressed or self.evidence.metrics:
                self._save_curves(reader.curves(final=True))
        self._read_extremes(final=True)

    def show(self, text: str) -> None:
        """Print text in the tmux pane, with secrets masked."""
        with suppress(OSError):
            os.write(1, redact(text, self._job["secrets"]).encode(errors="replace")[-_PANE_BYTES:])

    def _begin(self, restarts: list[str]) -> None:
        self.supervision = initial_state(self._run.now())
        self.supervision["restarts"] = restarts
        self.supervision["startup"] = {"activity": None, "since": self._run.now(), "seconds": {}}
        self._stalls = StallWatch(self.job, self._run.now())
        self._machine.begin_attempt(self.supervision)
        self._looked_elsewhere, self._redirected = 0.0, False

    def _log(self) -> Path:
        held = self._log_descriptor
        return self._log_path if held is None else Path(f"/proc/self/fd/{held}")

    def _look_elsewhere(self, since: float, allowed: float) -> None:
        """Count output to a file of the job's own as a sign of life, once the log is quiet."""
        now = self._run.now()
        if now - max(since, self._looked_elsewhere) > allowed / 3:
            self._looked_elsewhere = now
            for path in redirections(self.job(), self._log()):
                with suppress(OSError):
                    if time.time() - os.path.getmtime(path) < allowed / 2:
                        self.observer.seen.move(now)

    def _is_due(self, task: str, interval: float) -> bool:
        if due := time.monotonic() >= self._due.get(task, 0):
            self._due[task] = time.monotonic() + interval
        return due

    def _save_state(self) -> None:
        self.supervision["observed"] = asdict(self.observer.seen)
        self.supervision["log_replaced"] = not _same_file(self._log(), self._log_path)
        self._write(self._run.supervision_path, self.supervision, 1)

    def _save_curves(self, printed: Curves | None) -> None:
        curves = self.observer.curves
        record: CurvesRecord = {
            "hook": curves.points(),
            "loss_name": self.observer.seen.loss_name,
            "hook_leads": self.evidence.hook_leads,
            "log": printed,
        }
        with suppress(OSError):
            write_record(self._run.curves_path, record, durable=False)
            curves.changed = False
        self._save_extremes()

    def _read_extremes(self, final: bool) -> None:
        """Read a piece of the log. Of a flood, the command that ranks the run reads the rest."""
        with suppress(OSError, UsageError):
            self._save_extremes(self._extremes.catch_up(final, _CPU_SECONDS_FOR_EXTREMES) and final)

    def _save_extremes(self, complete: bool = False) -> None:
        seen, log = self.observer.seen, self._extremes.snapshot()
        hook: Extremes = {name: [] for name in seen.metrics}  # some may have been only NaN
        hook |= self.observer.curves.extremes
        save_extremes(
            self._run, {"hook": hook, "loss_name": seen.loss_name, "log": log, "complete": complete}
        )

    def _write(self, path: Path, record: Any, version: int) -> None:
        with suppress(OSError):  # a full disk must not end the supervision
            if (text := repr(record)) != self._written.get(path):
                write_record(path, record, version, durable=False)
                self._written[path] = text


def _same_file(one: Path, other: Path) -> bool:
    with suppress(OSError):
        return one.samefile(other)
    return False
