"""The supervisor's monitoring: read the log, time its pauses, sample the machine, save state."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..common.files import write_record
from ..common.messages import RunStatus
from ..common.text import redact
from ..health.stacks import take_stacks
from ..health.stalls import StallWatch
from ..health.supervisor_state import initial_state
from ..health.verdict import allowance_of, judge_run, lasting_stall
from ..logs.file_analyzer import SNAPSHOT_FORMAT, FileAnalyzer
from ..store.runs import Outcome, Run
from ..system.processes import all_processes
from ..system.resources import full_disks, memory_cgroup, read_memory
from .handoff import Job

_SECONDS_BETWEEN_SNAPSHOTS = 2.0
_SECONDS_BETWEEN_SAMPLES = 5.0
# Require several samples, since writing a checkpoint causes brief memory pressure.
_STARVED_SAMPLES = 3
_PANE_BYTES = 1 << 14


class Monitor:
    def __init__(self, run: Run, job: Job) -> None:
        self._run, self._job = run, job
        log = run.log()
        self.analyzer = FileAnalyzer(
            lambda: log, None, job["policy"]["progress_pattern"], job["secrets"]
        )
        self.supervision = initial_state(time.time())
        self._cgroup = memory_cgroup()
        self._written: dict[Path, str] = {}
        self._saved_at = self._sampled_at = 0.0
        self.begin_attempt()

    def begin_attempt(self) -> None:
        restarts = self.supervision["restarts"]
        self.supervision = {**initial_state(time.time()), "restarts": restarts}
        self._stalls = StallWatch(lambda: self._run.job(all_processes()), time.time())
        self._first_memory = self._memory = read_memory(self._cgroup)
        self._starved_samples = 0

    def look(self, final: bool = False) -> None:
        with suppress(OSError):  # a log that cannot be read must not end the supervision
            self.analyzer.catch_up(final, self.show)
        if final or time.monotonic() - self._sampled_at > _SECONDS_BETWEEN_SAMPLES:
            self._sample()
        if time.monotonic() - self._saved_at > _SECONDS_BETWEEN_SNAPSHOTS:
            self.save()

    def check_for_a_stall(self) -> None:
        supervision = self.supervision
        allowed = allowance_of(self._run, self.analyzer, supervision)
        lasting = lasting_stall(allowed, supervision)
        if lasting and lasting["certain"]:
            return
        stall = self._stalls.check(self.analyzer.tracker, allowed, time.time())
        if lasting and not (stall and stall["certain"]):
            return
        if stall:
            self.save_stacks()  # first, so that they are there when the state reads `stalled`
        if stall != supervision["stall"]:
            supervision["stall"] = stall
            self.save()

    def verdict(self, outcome: Outcome | None = None) -> RunStatus:
        return judge_run(self._run, self.analyzer, self.supervision, outcome, alive=not outcome)

    def save_stacks(self) -> None:
        with suppress(OSError):
            write_record(self._run.stacks_path, take_stacks(self._run, self._job["place"]))

    def save(self) -> None:
        self._saved_at = time.monotonic()
        self._write(self._run.snapshot_path, self.analyzer.snapshot(), SNAPSHOT_FORMAT)
        self._write(self._run.supervision_path, self.supervision, 1)

    def show(self, text: str) -> None:
        """Print text in the tmux pane, with secrets masked."""
        with suppress(OSError):
            os.write(1, redact(text, self._job["secrets"]).encode(errors="replace")[-_PANE_BYTES:])

    def _write(self, path: Path, record: Any, version: int) -> None:
        with suppress(OSError):  # a full disk must not end the supervision
            if (text := repr(record)) != self._written.get(path):
                write_record(path, record, version)
                self._written[path] = text

    def _sample(self) -> None:
        self._sampled_at = time.monotonic()
        earlier, self._memory = self._memory, read_memory(self._cgroup)
        starved = self._memory.starved_since(earlier)
        self._starved_samples = self._starved_samples + 1 if starved else 0
        self.supervision["starved"] = self._starved_samples >= _STARVED_SAMPLES
        self.supervision["oom_kills"] = self._memory.oom_kills - self._first_memory.oom_kills
        self.supervision["full_disks"] = full_disks(self._run.disks())
