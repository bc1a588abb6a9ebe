"""The host's half of `status` and `runs`."""

from __future__ import annotations

from itertools import islice

from ..common import requests
from ..common.messages import RunStatus
from ..common.requests import LaunchStatus, RunsQuery
from ..health.judge import Judge, status_of
from ..store.context import Context, handles
from ..store.lookup import by_group_launch, run_or_queued, unstarted
from ..store.queue import QueuedLaunch
from ..store.runs import Run, history


@handles(requests.STATUS)
def status(context: Context, tag: str | None) -> RunStatus:
    return status_of(run_or_queued(context, tag))


@handles(requests.LAUNCH_STATUS)
def launch_status(context: Context, launch: str) -> LaunchStatus:
    one = by_group_launch(context.workspace, launch)
    if not isinstance(one, Run):
        return {"status": status_of(one), "progressed": False}
    judge = Judge(one)
    return {"status": judge.status(), "progressed": judge.evidence.progressed}


@handles(requests.RUNS)
def runs(context: Context, query: RunsQuery) -> list[RunStatus]:
    workspace, tag, limit = context.workspace, query["tag"], query["limit"]
    if tag:
        run_or_queued(context, tag)  # an unknown tag is an error
    queued = islice(unstarted(workspace, lambda entry: entry.belongs(tag, None)), limit)
    listed: list[Run | QueuedLaunch] = [*queued, *islice(history(workspace, tag), limit)]
    listed.sort(key=lambda one: one.number, reverse=True)
    return [{**status_of(one), "stacks": []} for one in listed[:limit]]
