"""Put launches in the queue, and cancel them."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from ..common.errors import HostError
from ..common.files import sync_folder, write_record
from ..common.requests import LaunchRequest
from ..common.text import count, some
from ..store import unfinished
from ..store.context import Context
from ..store.index import DRAFT, Index, drafts
from ..store.queue import QueuedLaunch, QueueRecord, changing_queue, waiting_launches
from ..store.runs import number_of, run_spec
from ..store.workspace import Workspace
from ..supervisor.stopping import STOP_SIGNAL
from ..system.processes import ProcessId
from ..system.tmux import Tmux
from .start import forget_lost, gpus_to_await, in_tmux, store_agent

# What a launch waits for until its worker has looked.
ITS_TURN = "its turn"


class Queued(NamedTuple):
    """A launch, as a queue worker gets it. `Seat` explains the last two fields."""

    id: str
    request: LaunchRequest
    replaces: Sequence[str] = ()
    prefers: Sequence[int] = ()


def with_own_session(request: LaunchRequest) -> LaunchRequest:
    """Give a launch that needs GPUs a session that no other run on the host has."""
    if not request["need_gpus"]:
        return request
    return {**request, "session": f"{request['session'][:50]}-{os.urandom(4).hex()}"}


def enqueue(
    context: Context,
    tmux: Tmux,
    launches: Sequence[Queued],
    waits_for: str = ITS_TURN,
    resuming: bool = False,
) -> list[QueuedLaunch]:
    """Hand these launches to one new worker, all or none. The caller holds the lock of launches."""
    workspace, (first_id, first, *_) = context.workspace, launches[0]
    session = f"{first['session']}-queued-{number_of(first_id)}-{first_id[-4:]}"
    gpus = gpus_to_await(first, context.place)
    workspace.queue.mkdir(exist_ok=True)
    _withdraw_drafts(workspace)
    mark = workspace.queue / f"{DRAFT}{number_of(first_id)}"
    with in_tmux(tmux, session, store_agent(workspace), "wait", first_id) as (worker, channel):
        waiter = worker.identity()
        records = [
            _record(workspace, one, waiter, waits_for if one.id == first_id else ITS_TURN)
            for one in launches
        ]
        # If this process dies before it confirms, the worker withdraws what is new.
        new = [] if resuming else [one.id for one in launches]
        place, env = context.place, dict(os.environ)
        channel.send({"launches": launches, "new": new, "place": place, "env": env})
        try:
            if len(new) > 1:  # the host may go down before the last record is written
                mark.touch()
                sync_folder(workspace.queue)
            unfinished.issue(workspace, {q.id: q.request for q in launches}, place, gpus, resuming)
            entries = [QueuedLaunch(workspace, record) for record in records]
            for entry in entries:
                write_record(entry.path, entry.record, durable=False)
        except OSError:
            withdraw(workspace, new)
            raise
        mark.unlink(missing_ok=True)
        for folder in (workspace.queue, workspace.private):
            sync_folder(folder)
        channel.send(records)
        channel.receive()
    Index.of(workspace)  # so that the index knows the launches, should their files be damaged
    if not resuming:
        forget_lost(workspace, {one.request["tag"] for one in launches}, new)
    return entries


def withdraw(workspace: Workspace, ids: Sequence[str]) -> None:
    """Remove launches that were never accepted."""
    for run_id in ids:
        (workspace.queue / f"{run_id}.json").unlink(missing_ok=True)
    unfinished.discard(workspace, *ids)


def _withdraw_drafts(workspace: Workspace) -> None:
    withdraw(workspace, drafts(os.listdir(workspace.queue)))
    for mark in workspace.queue.glob(f"{DRAFT}*"):
        mark.unlink()


def cancel(context: Context, entries: Sequence[QueuedLaunch]) -> None:
    """Cancel queued launches all at once, so that none starts in a turn that another frees."""
    workspace, by = context.workspace, context.place.get("owner")
    workers = {worker for entry in entries if (worker := entry.waiting())}
    if not workers:
        return
    names = f"the queued launch of {entries[0].tag}"
    context.notice(f"cancelling {count(len(entries), 'queued launch') if entries[1:] else names}")
    for worker in workers:
        worker.signal(signal.SIGCONT)  # a suspended one may hold the lock
    with changing_queue(workspace):
        current = (entry.refreshed() for entry in entries)
        unstarted = [e for e in current if isinstance(e, QueuedLaunch) and not e.record["ending"]]
        unfinished.discard(workspace, *(entry.id for entry in unstarted))
        unmarked = [entry for entry in unstarted if not _mark_cancelled(entry, by)]
        sync_folder(workspace.queue)
    # The workers of earlier versions heed only a signal. The last in the queue gets it first.
    others = waiting_launches(workspace, ignored={entry.id for entry in entries})
    idle = workers - {entry.waiting() for entry in others}
    for worker in sorted(idle, key=lambda one: one.started, reverse=True):
        worker.signal(STOP_SIGNAL)
        while worker.alive():  # it exits at once, unless it has begun to launch
            time.sleep(0.02)
    if tags := [entry.tag for entry in unmarked if entry.waiting()]:
        raise HostError(
            f"cannot cancel {some(tags)}, since nothing in {workspace.queue} can be changed",
            "free some space, or cancel the whole queue with: dflashctl stop --queued",
        )


def _mark_cancelled(entry: QueuedLaunch, by: str | None) -> bool:
    ending = {"state": "stopped", "message": "", "hint": "", "by": by}
    with suppress(OSError):
        write_record(entry.path, {**entry.record, "ending": ending}, durable=False)
        return True
    with suppress(OSError):  # the disk is full
        entry.path.unlink()
        return True
    return False


def _record(workspace: Workspace, one: Queued, waiter: ProcessId, waits_for: str) -> QueueRecord:
    earlier, resumed = QueuedLaunch.load(workspace, one.id), one.request["resumed"]
    return {
        **run_spec(one.id, one.request),
        "queued": time.time(),
        "waiter": waiter,
        "waits_for": waits_for,
        "ending": None,
        "resumes": resumed["run"] if resumed else None,
        "requeued": earlier.record.get("requeued", 0) + 1 if earlier else 0,
    }
