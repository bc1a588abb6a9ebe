"""Launches that wait their turn. One becomes a run, with the same id, when it starts.

`launch` writes the record, and from then on only the process that waits.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import chain
from typing import Literal, TypedDict

from ..common.errors import NotFound
from ..common.files import read_record, write_record
from ..common.messages import Member, RunStatus, State
from ..logs.diagnosis import finding
from ..logs.progress_tracker import no_progress
from ..system.processes import Process, ProcessId
from .runs import Run, RunSpec, history, ids_in, is_meant, latest_run, number_of
from .workspace import Workspace


class Ending(TypedDict):
    state: Literal["stopped", "failed"]
    message: str
    hint: str


class QueueRecord(RunSpec):
    member: Member | None
    queued: float
    waiter: ProcessId
    waits_for: str
    ending: Ending | None


class QueuedLaunch:
    def __init__(self, workspace: Workspace, record: QueueRecord) -> None:
        self.workspace, self.record = workspace, record
        self.id, self.tag, self.session = record["id"], record["tag"], record["session"]
        self.number = number_of(self.id)
        self.path = workspace.queue / f"{self.id}.json"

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

    def belongs(self, tag: str | None, group: str | None) -> bool:
        return is_meant(self.tag, self.record["member"], tag, group)

    def refreshed(self) -> Run | QueuedLaunch:
        """As it is now. In this order, since the run's record comes before the entry goes."""
        entry = QueuedLaunch.load(self.workspace, self.id)
        return Run.load(self.workspace, self.id) or entry or self

    def status(self) -> RunStatus:
        record, ending = self.record, self.record["ending"]
        state: State
        if ending:
            state = ending["state"]
            found = [finding("not-started", ending["message"], ending["hint"])]
            found = found if state == "failed" else []
        elif self.waiting():
            state, found = "queued", [finding("waiting", f"it waits for {record['waits_for']}")]
        else:
            state, advice = "lost", "queue it again"
            found = [finding("lost", "the process that held it in the queue is gone", advice)]
        return {
            "run": self.id,
            "tag": self.tag,
            "state": state,
            "exit_code": None,
            "release": record["release"],
            "session": self.session,
            "log": str(self.workspace.log(self.tag)),
            "dir": str(self.workspace.tag_folder(self.tag)),
            "started": None,
            "seconds": None,
            "progress": no_progress(),
            "findings": found,
            "restarts": 0,
            "stacks": [],
            "member": record["member"],
            "clock": time.time(),
            "failed_at": None,
        }


def entries(workspace: Workspace) -> list[QueuedLaunch]:
    """Those that have not started, the oldest first."""
    ids = sorted(ids_in(workspace.queue), key=number_of)
    found = (QueuedLaunch.load(workspace, name) for name in ids if not Run.load(workspace, name))
    return list(filter(None, found))


def meant(workspace: Workspace, tag: str | None, group: str | None) -> Run | QueuedLaunch:
    """What a command is about: the latest run while it lives, and else what comes after it."""
    unstarted = [entry for entry in entries(workspace) if entry.belongs(tag, group)]
    run = next(history(workspace, tag, group), None)
    if unstarted and not (run and run.alive()):
        if waiting := next((entry for entry in unstarted if entry.waiting()), None):
            return waiting
        last = unstarted[-1].refreshed()
        cancelled = isinstance(last, QueuedLaunch) and last.cancelled()
        if not run or (last.number > run.number and not cancelled):
            return last
    return run or latest_run(workspace, tag, group)


def launch_of(one: Run | QueuedLaunch) -> str | None:
    """The id that all members of a group have for it."""
    member = one.record.get("member")
    return member["launch"] if member else None


def part_in(workspace: Workspace, launch: str) -> Run | QueuedLaunch:
    # The queue first, since an entry may become a run meanwhile.
    known: Iterator[Run | QueuedLaunch] = chain(entries(workspace), history(workspace))
    if found := next((one for one in known if launch_of(one) == launch), None):
        return found
    raise NotFound("the launch has not reached this host", "see `dflashctl status` there")
