"""The host's half of `status` and `runs`."""

from __future__ import annotations

from itertools import islice

from ..common.messages import RunQuery, RunsQuery, RunStatus
from ..health.judge import status_of
from ..store.context import Context
from ..store.queue import QueuedLaunch, entries, meant, part_in
from ..store.runs import Run, history


def status(context: Context, query: RunQuery) -> RunStatus:
    return status_of(meant(context.workspace, query["tag"], context.place["group"]))


def status_of_launch(context: Context, launch: str) -> RunStatus:
    return status_of(part_in(context.workspace, launch))


def runs(context: Context, query: RunsQuery) -> list[RunStatus]:
    workspace, tag, limit = context.workspace, query["tag"], query["limit"]
    if tag:
        meant(workspace, tag, None)
    unstarted = [entry for entry in entries(workspace) if entry.belongs(tag, None)]
    listed: list[Run | QueuedLaunch] = [*unstarted, *islice(history(workspace, tag), limit)]
    listed.sort(key=lambda one: one.number, reverse=True)
    return [{**status_of(one), "stacks": []} for one in listed[:limit]]
