"""Find the runs and queued launches that `resume` may start again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

from ..common.text import some
from ..health.judge import status_of
from ..store import unfinished
from ..store.context import Context
from ..store.index import Index, number_of
from ..store.lookup import unstarted
from ..store.owners import is_anothers
from ..store.queue import QueuedLaunch, Turn, load_launch
from ..store.runs import Launch, Run, history
from ..store.tag_files import is_removed
from ..store.tags import find_tags
from ..store.unfinished import Ticket
from ..store.workspace import Workspace


class Lost(NamedTuple):
    launch: Run | QueuedLaunch
    ticket: Ticket | None  # None if an earlier version launched it, or `stop` has named it since
    recent: (
        bool  # the last shutdown lost it, and it is not another person's, so it need not be named
    )


def find_lost(workspace: Workspace, patterns: list[str], owner: str | None = None) -> list[Lost]:
    """Return what is lost, in the order in which it is to start. Patterns narrow it to tags."""
    last_boot = unfinished.last_boot(workspace)
    tags = set(find_tags(workspace, patterns)) if patterns else None
    found = {one.id: Lost(one, None, not patterns) for one in _without_tickets(workspace, tags)}
    index = Index.of(workspace)
    listed = {*index.runs, *index.queue}  # which leaves out a sweep that is not whole
    for ticket in unfinished.tickets(workspace):
        if ticket["id"] in listed and (launch := load_launch(workspace, ticket["id"])):
            recent = ticket["claimed"] or ticket["boot"] == last_boot
            found[launch.id] = Lost(launch, ticket, recent and not is_anothers(launch, owner))
    queue = [lost.launch for lost in found.values() if isinstance(lost.launch, QueuedLaunch)]
    continued = {entry.record.get("resumes") for entry in queue if not entry.record["ending"]}

    def is_due(one: Run | QueuedLaunch) -> bool:
        if tags is not None and one.tag not in tags:
            return False
        if isinstance(one, Run):
            latest = next(history(workspace, one.tag), one)
            if one.supervisor() or one.id in continued or latest.id != one.id or is_removed(one):
                return False
        return status_of(one)["state"] == "lost"

    return sorted((lost for lost in found.values() if is_due(lost.launch)), key=_turn)


def give_up_lost(context: Context, chosen: Iterable[Launch]) -> None:
    """Keep a later `resume` from starting what `stop` was aimed at, unless it is named."""
    with_tickets = set(unfinished.ids(context.workspace))
    if tags := {one.id: one.tag for one in chosen if one.id in with_tickets}:
        unfinished.discard(context.workspace, *tags)
        context.notice(f"lost, and from now on resumed only by name: {some([*tags.values()])}")


def _turn(lost: Lost) -> Turn:
    one = lost.launch
    return one.turn if isinstance(one, QueuedLaunch) else (0, -1, one.number)


def _without_tickets(workspace: Workspace, tags: set[str] | None) -> Iterator[Run | QueuedLaunch]:
    """Yield the latest run of each named tag, and its newest launch if that never started.

    With no tags, yield what an earlier version left: its latest run, and the queue after it.
    """
    if tags is None:
        if (last := next(history(workspace), None)) and "resumes" not in last.record:
            yield last
            after = takewhile(
                lambda e: e.number > last.number, unstarted(workspace, lambda _: True)
            )
            yield from (entry for entry in after if "resumes" not in entry.record)
        return

    index = Index.of(workspace)

    def first_of_each_tag(ids: list[str]) -> dict[str, str]:
        known = ((index.summaries[one].tag, one) for one in ids[::-1] if one in index.summaries)
        return {tag: one for tag, one in known if tag in tags}

    runs, queue = first_of_each_tag(index.runs), first_of_each_tag(index.queue)
    later = [one for tag, one in queue.items() if number_of(one) > number_of(runs.get(tag, "0"))]
    yield from filter(None, (load_launch(workspace, one) for one in (*runs.values(), *later)))
