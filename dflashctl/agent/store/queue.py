"""Queued launches. When one starts, it becomes a run with the same id.

`launch` writes the record. From then on its queue worker and `stop` do, in `changing_queue`.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager
from typing import Literal, TypedDict, cast

from ..common.files import read_record, write_record
from ..common.messages import RunSpec
from ..system.locks import locked
from ..system.processes import Process, ProcessId, all_processes
from . import formats, unfinished
from .index import Index, Summary
from .runs import Launch, Run
from .salvage import daemons, salvaged_spec
from .workspace import Workspace

Turn = tuple[int, int, int]


class _CancelledBy(TypedDict, total=False):
    by: str | None


class Ending(_CancelledBy):
    state: Literal["stopped", "failed"]
    message: str
    hint: str


class _AddedKeys(TypedDict, total=False):
    resumes: str | None  # the id of the lost run that this launch continues
    requeued: int  # how often `resume` has put this launch back in the queue


class QueueRecord(RunSpec, _AddedKeys):
    queued: float
    waiter: ProcessId  # the queue worker
    waits_for: str
    ending: Ending | None


class QueuedLaunch(Launch):
    def __init__(self, workspace: Workspace, record: QueueRecord) -> None:
        super().__init__(workspace, record)
        self.record = record
        self.path = workspace.queue / f"{self.id}.json"
        # A lost run goes before the queue that it had, even before an earlier lost run in it.
        resumes, waited = record.get("resumes"), record.get("requeued", 0)
        self.turn: Turn = (0, waited, self.number) if resumes else (1, 0, self.number)

    @classmethod
    def load(cls, workspace: Workspace, run_id: str) -> QueuedLaunch | None:
        """Load a queued launch. If its record is damaged, its live worker stands in for that."""
        path = workspace.queue / f"{run_id}.json"
        record = read_record(path, shape={**formats.QUEUE_ENTRY, "id": run_id})
        if record or not path.exists():
            return cls(workspace, record) if record else None
        worker = daemons("wait", all_processes()).get(run_id)
        if not (worker and (spec := salvaged_spec(workspace, run_id, worker))):
            return None
        rest = {"queued": 0, "waiter": worker.identity(), "waits_for": "its turn", "ending": None}
        return cls(workspace, cast(QueueRecord, {**spec, **rest}))

    def save(self) -> None:
        write_record(self.path, self.record)
        Index.of(self.workspace)  # so that the index knows the launch, should this file be damaged

    def waiting(self) -> Process | None:
        return None if self.record["ending"] else Process.recall(self.record["waiter"])

    def cancelled(self) -> bool:
        ending = self.record["ending"]
        return bool(ending and ending["state"] == "stopped")

    def refreshed(self) -> Run | QueuedLaunch:
        """Reload it, as a run if it has started. A run is saved before its entry is removed."""
        entry = QueuedLaunch.load(self.workspace, self.id)
        return Run.load(self.workspace, self.id) or entry or self


def load_launch(workspace: Workspace, run_id: str) -> Run | QueuedLaunch | None:
    """Load a launch, as a run if it has started."""
    return Run.load(workspace, run_id) or QueuedLaunch.load(workspace, run_id)


def entries(workspace: Workspace, tag: str | None = None) -> list[QueuedLaunch]:
    """Return the queued launches that never started, in their order, even cancelled ones."""
    index = Index.of(workspace)
    found = _in_order(workspace, index.where(index.queue, lambda one: one.belongs(tag, None)))
    return [entry for entry in found if entry.belongs(tag, None)]


def waiting_launches(
    workspace: Workspace,
    wanted: Callable[[Summary], bool] = lambda _: True,
    ignored: Collection[str] = (),
) -> list[QueuedLaunch]:
    """Return the queued launches that still wait for their turn, the next one first."""
    if not (workers := daemons("wait", all_processes())):
        return []
    # A worker's command line names only its first launch. The others are found by their tickets.
    index = Index.of(workspace)
    ids = {*workers, *unfinished.ids(workspace)}.intersection(index.queue).difference(ignored)
    found = _in_order(workspace, index.where([*ids], wanted))
    return [entry for entry in found if wanted(entry.summary()) and entry.waiting()]


def changing_queue(workspace: Workspace) -> AbstractContextManager[None]:
    """Hold the lock under which a queued launch is either started or cancelled, never both."""
    return locked(workspace.queue, lambda: None)


def _in_order(workspace: Workspace, ids: Iterable[str]) -> list[QueuedLaunch]:
    found = (QueuedLaunch.load(workspace, name) for name in ids if not Run.load(workspace, name))
    return sorted(filter(None, found), key=lambda entry: entry.turn)
