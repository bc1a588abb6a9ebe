"""Find the runs and queued launches that `resume` may start again."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import NamedTuple

from ..common.text import some
from ..health.judge import status_of
from ..store import unfinished
from ..store.context import Context
from ..store.queue import QueuedLaunch, entries
from ..store.runs import Launch, Run, history
from ..store.unfinished import Ticket
from ..store.workspace import Workspace


class Lost(NamedTuple):
    launch: Run | QueuedLaunch
    ticket: Ticket | None  # None if an earlier version launched it, or `stop` has named it since
    recent: bool  # the last shutdown lost it, so it need not be named


def find_lost(workspace: Workspace, patterns: list[str]) -> list[Lost]:
    """Return what is lost, in the order in which it is to start. Patterns narrow it to tags."""
    queue, last_boot = entries(workspace), unfinished.last_boot(workspace)
    found: dict[str, Lost] = {}
    for one in _without_tickets(workspace, queue, patterns):
        found[one.id] = Lost(one, None, not patterns)
    unstarted = {entry.id: entry for entry in queue}
    for ticket in unfinished.tickets(workspace):
        if launch := unstarted.get(ticket["id"]) or Run.load(workspace, ticket["id"]):
            found[launch.id] = Lost(
                launch, ticket, ticket["claimed"] or ticket["boot"] == last_boot
            )
    continued = {e.record.get("resumes") for e in queue if not e.record["ending"]}

    def is_due(one: Run | QueuedLaunch) -> bool:
        if patterns and not any(fnmatchcase(one.tag, pattern) for pattern in patterns):
            return False
        if isinstance(one, Run):
            latest = next(history(workspace, one.tag), one)
            if one.id in continued or latest.id != one.id:
                return False
        return status_of(one)["state"] == "lost"

    return sorted((lost for lost in found.values() if is_due(lost.launch)), key=_turn)


def give_up_lost(context: Context, named: Callable[[Launch], bool]) -> None:
    """Keep a later `resume` from starting what `stop` was aimed at, unless it is named."""
    workspace = context.workspace
    chosen = [lost.launch for lost in find_lost(workspace, []) if named(lost.launch)]
    if tags := [one.tag for one in chosen if unfinished.discard(workspace, one.id)]:
        context.notice(f"lost, and from now on resumed only by name: {some(tags)}")


def _turn(lost: Lost) -> tuple[bool, int]:
    one = lost.launch
    return one.turn if isinstance(one, QueuedLaunch) else (False, one.number)


def _without_tickets(
    workspace: Workspace, queue: list[QueuedLaunch], patterns: list[str]
) -> Iterator[Run | QueuedLaunch]:
    """Yield the latest run of each named tag, and its newest launch if that never started."""
    if not patterns:
        if not unfinished.ever_issued(workspace) and (last := next(history(workspace), None)):
            yield last
            yield from (entry for entry in queue if entry.number > last.number)
        return
    latest: dict[str, Run] = {}
    for run in history(workspace):
        latest.setdefault(run.tag, run)
    yield from latest.values()
    for tag, entry in {entry.tag: entry for entry in queue}.items():
        if tag not in latest or entry.number > latest[tag].number:
            yield entry
