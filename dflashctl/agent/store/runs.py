"""A run's records, and the processes that belong to it.

`launch` writes run.json, the notifier notify.json, and the supervisor the rest. `stop` writes the
outcome only once the supervisor is gone, so no file has two writers at a time.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal, TypedDict, cast

from ..common.files import read_record, write_record
from ..common.messages import RunSpec, StacksReport
from ..common.placeholders import without_secrets
from ..common.requests import LaunchRequest
from ..common.secrets import KNOWN
from ..system.environment import RUN_VARIABLE
from ..system.processes import Process, ProcessId, all_processes, boot_id, with_descendants
from . import formats
from .index import Index, Summary, new_run_ids
from .index import ids_in as ids_in
from .index import number_of as number_of
from .salvage import daemons, job_variables, salvaged_spec
from .workspace import Workspace

SCRATCH_DISKS = ("/tmp", "/dev/shm")

_RESERVED_BYTES = 1 << 18


class _AddedKeys(TypedDict, total=False):
    """Keys that older records lack."""

    stall_after: float | None
    progress_pattern: str | None
    clock_offset: float  # the Unix time minus the monotonic time, at the launch
    resumes: str | None  # the id of the lost run that this one continues
    gpu_ids: list[int] | None  # those of `gpus`, or else of the job's CUDA_VISIBLE_DEVICES


class RunRecord(RunSpec, _AddedKeys):
    python: str
    copy_to: str | None
    clear: list[str]
    started: float
    supervisor: ProcessId
    old_log: str | None  # the log's name under logs/, once the tag was launched again


class _AddedOutcomeKeys(TypedDict, total=False):
    left_running: list[str]  # the processes that a finished command left behind
    shutdown: bool  # the host was shutting down


class Outcome(_AddedOutcomeKeys):
    state: Literal["succeeded", "failed", "stopped"]
    exit_code: int | None
    ended: float
    interrupted_by: str | None  # the signal to the supervisor, if no dflashctl command stopped it


class Launch:
    """What a run and a queued launch have in common."""

    def __init__(self, workspace: Workspace, spec: RunSpec) -> None:
        self.workspace, self.spec = workspace, spec
        self.id, self.tag, self.session = spec["id"], spec["tag"], spec["session"]
        self.number = number_of(self.id)
        self.member, self.owner = spec.get("member"), spec.get("owner")
        self.gpu_ids = spec["gpus"]  # None if it named no GPUs, and so may use all
        self.group_launch = self.member["launch"] if self.member else None

    def summary(self) -> Summary:
        return Summary(self.tag, self.session, self.spec["release"], self.spec["gpus"], self.member)

    def belongs(self, tag: str | None, group: str | None) -> bool:
        return self.summary().belongs(tag, group)


class Run(Launch):
    def __init__(self, workspace: Workspace, record: RunRecord, damaged: bool = False) -> None:
        super().__init__(workspace, record)
        self.record = record
        self.gpu_ids = record.get("gpu_ids", record["gpus"])
        self.damaged = damaged  # `record` is only a stand-in, with no command or arguments
        self.folder = workspace.records / self.id
        self.snapshot_path = self.folder / "health.json"
        self.supervision_path = self.folder / "supervision.json"
        self.stacks_path = self.folder / "stacks.json"
        self.curves_path = self.folder / "metrics.json"
        self.notify_path = self.folder / "notify.json"

    @classmethod
    def load(cls, workspace: Workspace, run_id: str) -> Run | None:
        """Load a run. If its record is damaged, return what else is known of it, if anything."""
        path = workspace.records / run_id / "run.json"
        if record := _read_run(path):
            return cls(workspace, record)
        # A record that was moved away from under a live job counts as damaged too.
        if os.path.lexists(path) or (path.parent.is_dir() and job_variables(run_id)):
            record = _salvaged_record(workspace, run_id, path)
        return cls(workspace, record, damaged=True) if record else None

    @property
    def reports_facts(self) -> bool:
        """False for a run of dflashctl 0.2.0, whose supervisor knows only the log."""
        return "clock_offset" in self.record

    def now(self) -> float:
        """Return the time on the run's clock: Unix time, except that it never jumps."""
        return time.monotonic() + self.record["clock_offset"] if self.reports_facts else time.time()

    def save(self) -> None:
        if not self.damaged:
            write_record(self.folder / "run.json", self.record)
            Index.of(self.workspace)  # so that the index knows the run, should this file be damaged

    def outcome(self) -> Outcome | None:
        outcome: Outcome | None = read_record(self.folder / "outcome.json", shape=formats.OUTCOME)
        return outcome

    def saved_stacks(self) -> StacksReport | None:
        if not (record := read_record(self.stacks_path, shape=formats.STACKS)):
            return None
        taken, processes = record["taken"], record["processes"]
        return StacksReport(run=self.id, tag=self.tag, taken=taken, saved=True, processes=processes)

    def reserve_outcome(self) -> None:
        """Reserve space for the outcome, since a full disk is one way that a run ends."""
        (self.folder / "spare").write_bytes(os.urandom(_RESERVED_BYTES))

    def release_reserve(self) -> None:
        (self.folder / "spare").unlink(missing_ok=True)

    def save_outcome(self, outcome: Outcome) -> None:
        self.release_reserve()
        write_record(self.folder / "outcome.json", outcome)

    def log(self) -> Path:
        """Return the log's current path. A relaunch of the tag moves it under logs/."""
        old_log = (_read_run(self.folder / "run.json") or self.record)["old_log"]
        return self.workspace.old_logs / old_log if old_log else self.workspace.log(self.tag)

    def append_to_log(self, line: str) -> None:
        with self.log().open("a+b") as log:
            log.seek(max(0, log.tell() - 1))
            start = "" if log.read(1) in b"\n" else "\n"
            log.write(f"{start}{line}\n".encode(errors="replace"))

    def disks(self) -> list[Path]:
        """Return the folders that a job most likely writes to."""
        workspace = self.workspace
        return [workspace.root, workspace.tag_folder(self.tag), *map(Path, SCRATCH_DISKS)]

    def rebooted(self) -> bool:
        """Whether the host has restarted. A container keeps its boot id, but gets a new init."""
        known, init = self.record["supervisor"], Process.find(1)
        return boot_id() != known["boot"] or bool(init and init.started > known["started"])

    def supervisor(self) -> Process | None:
        return Process.recall(self.record["supervisor"])

    def job(self, processes: list[Process]) -> set[Process]:
        """Return the supervisor's descendants, and the process trees that carry the run's id."""
        supervisor = self.supervisor()
        roots = [
            p for p in processes if p == supervisor or p.environment().get(RUN_VARIABLE) == self.id
        ]
        return {p for p in with_descendants(roots, processes) if p != supervisor}

    def alive(self) -> bool:
        return bool(self.supervisor() or self.job(all_processes()))

    def active(self) -> bool:
        """Whether it is alive by more than the helpers that its finished command left behind."""
        outcome = self.outcome()
        return bool(self.supervisor()) if outcome and outcome.get("left_running") else self.alive()


def run_spec(run_id: str, request: LaunchRequest) -> RunSpec:
    """Return what is recorded of a launch, which holds no secret."""
    request = without_secrets(request, [*request["secrets"], *KNOWN])
    return {
        "id": run_id,
        "tag": request["tag"],
        "session": request["session"],
        "release": request["release"],
        "command": request["command"],
        "args": request["args"],
        "gpus": request["gpus"],
        "member": request["member"],
        "owner": request["owner"],
        "job": request["job"],
        "variables": request["variables"],
        "need_gpus": request["need_gpus"],
        "trial": request["trial"],
    }


def history(
    workspace: Workspace, tag: str | None = None, group: str | None = None
) -> Iterator[Run]:
    """Yield the runs, the most recently started first."""
    return runs_where(workspace, lambda run: run.belongs(tag, group))


def runs_where(workspace: Workspace, wanted: Callable[[Summary], bool]) -> Iterator[Run]:
    """Yield the wanted runs, the most recently started first, and open no other record."""
    index = Index.of(workspace)
    for run_id in index.where(index.runs, wanted):
        if (run := Run.load(workspace, run_id)) and wanted(run.summary()):
            yield run


def live_runs(workspace: Workspace) -> list[Run]:
    """Return the runs that have a process, the most recently started first."""
    processes = all_processes()
    marked = {process.environment().get(RUN_VARIABLE) for process in processes}
    ids = marked | daemons("supervise", processes).keys()
    runs = (Run.load(workspace, run_id) for run_id in Index.of(workspace).runs if run_id in ids)
    return [run for run in runs if run and (run.id in marked or run.supervisor())]


def new_run_id(workspace: Workspace) -> str:
    return next(new_run_ids(workspace))


def record_start_order(workspace: Workspace, run_id: str) -> None:
    Index.of(workspace).note_start(run_id)


def _read_run(path: Path) -> RunRecord | None:
    record: RunRecord | None = read_record(path, shape={**formats.RUN, "id": path.parent.name})
    return record


def _salvaged_record(workspace: Workspace, run_id: str, path: Path) -> RunRecord | None:
    supervisor = daemons("supervise", all_processes()).get(run_id)
    if not (spec := salvaged_spec(workspace, run_id, supervisor)):
        return None
    index = Index.of(workspace)
    of_its_tag = index.where(index.runs, lambda run: run.tag == spec["tag"])
    latest = next((one for one in of_its_tag if one == run_id or one in index.summaries), run_id)
    nobody = ProcessId(pid=0, started=sys.maxsize, boot=boot_id())
    outcome = read_record(path.with_name("outcome.json"), shape=formats.OUTCOME)
    started = time.time() - supervisor.age() if supervisor else path.parent.lstat().st_mtime
    rest: dict[str, object] = {
        "python": "python3",
        "copy_to": None,
        "clear": [],
        "started": min(started, outcome["ended"]) if outcome else started,
        "supervisor": supervisor.identity() if supervisor else nobody,
        "old_log": None if latest == run_id else "unknown",
    }
    return cast(RunRecord, {**spec, **rest})
