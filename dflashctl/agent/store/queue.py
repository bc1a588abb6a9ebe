"""Queued launches. When one starts, it becomes a run with the same id.

`launch` writes the record, and from then on only its queue worker does.
"""

from __future__ import annotations

from typing import Literal, TypedDict

from ..common.files import read_record, write_record
from ..common.messages import RunSpec
from ..system.processes import Process, ProcessId
from .runs import Launch, Run, ids_in
from .workspace import Workspace


class Ending(TypedDict):
    state: Literal["stopped", "failed"]
    message: str
    hint: str


class _AddedKeys(TypedDict, total=False):
    resumes: str | None  # the id of the lost run that this launch continues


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
        self.turn = (not record.get("resumes"), self.number)  # a lost run goes before its queue

    @classmethod
    def load(cls, workspace: Workspace, run_id: str) -> QueuedLaunch | None:
        record = read_record(workspace.queue / f"{run_id}.json")
        return cls(workspace, record) if record else None

    def save(self) -> None:
        write_record(self.path, self.record)

    def waiting(self) -> Process | None:
        return None if self.record["ending"] else Process.recall(self.record["waiter"])

    def cancelled(self) -> bool:
        ending = self.record["ending"]
        return bool(ending and ending["state"] == "stopped")

    def refreshed(self) -> Run | QueuedLaunch:
        """Reload it, as a run if it has started. A run is saved before its entry is removed."""
        entry = QueuedLaunch.load(self.workspace, self.id)
        return Run.load(self.workspace, self.id) or entry or self


def entries(workspace: Workspace) -> list[QueuedLaunch]:
    """Return the queued launches that never started, in their order, even cancelled ones."""
    ids = ids_in(workspace.queue)
    found = (QueuedLaunch.load(workspace, name) for name in ids if not Run.load(workspace, name))
    return sorted(filter(None, found), key=lambda entry: entry.turn)


def waiting_launches(workspace: Workspace) -> list[QueuedLaunch]:
    """Return the queued launches that still wait for their turn, the next one first."""
    return [entry for entry in entries(workspace) if entry.waiting()]
