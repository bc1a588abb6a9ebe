"""Decide which run a command means.

A tag means that tag's latest run. No tag means the latest run of the workspace or, for a command
that was given a group, the latest run of that group.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from ..common.errors import NotFound
from ..common.text import some
from .context import Context
from .queue import QueuedLaunch, entries
from .runs import Launch, Run, history
from .workspace import Workspace


def latest_run(context: Context, tag: str | None) -> Run | None:
    """Return the last run to have started, if there is one."""
    return next(history(context.workspace, tag, context.place["group"]), None)


def require_run(context: Context, tag: str | None) -> Run:
    """Return the last run to have started, or raise NotFound."""
    if run := latest_run(context, tag):
        return run
    if tags := sorted({run.tag for run in history(context.workspace)}):
        asked = f"tag {tag}" if tag else f"group {context.place['group']}"
        raise NotFound(f"the {asked} has no run here", f"these tags have runs: {some(tags, 10)}")
    raise NotFound(
        f"nothing was launched in {context.workspace.root} yet",
        f"start a run with: dflashctl launch --tag {tag or 'NAME'}",
    )


def run_or_queued(context: Context, tag: str | None) -> Run | QueuedLaunch:
    """Return the latest run while it is live, and after that the queued launch that follows it."""
    group = context.place["group"]
    unstarted = [entry for entry in entries(context.workspace) if entry.belongs(tag, group)]
    run = latest_run(context, tag)
    if unstarted and not (run and run.active()):
        if waiting := next((entry for entry in unstarted if entry.waiting()), None):
            return waiting
        last = unstarted[-1].refreshed()
        cancelled = isinstance(last, QueuedLaunch) and last.cancelled()
        if not run or (last.number > run.number and not cancelled):
            return last
    return run or require_run(context, tag)


def outputs_tag(context: Context, tag: str | None) -> str:
    """Return the tag whose folder is meant. A folder that exists needs no run on record."""
    if tag and context.workspace.tag_folder(tag).is_dir():
        return tag
    return require_run(context, tag).tag


def by_name(workspace: Workspace, name: str) -> Launch:
    """Find a run or a queued launch by its id, number or group launch id, or else by its tag."""
    known: list[Launch] = [*history(workspace), *entries(workspace)[::-1]]
    numbered = [one for one in known if name in (one.id, str(one.number), one.group_launch)]
    if found := numbered or [one for one in known if one.tag == name]:
        return found[0]
    raise NotFound(f"there is no run or tag {name} here", "`dflashctl runs` lists them")


def by_group_launch(workspace: Workspace, launch: str) -> Run | QueuedLaunch:
    """Find this host's part in a group's launch."""
    # The queue is read first, since a queued launch may become a run meanwhile.
    known: Iterator[Run | QueuedLaunch] = chain(entries(workspace), history(workspace))
    if found := next((one for one in known if one.group_launch == launch), None):
        return found
    raise NotFound("the launch has not reached this host", "see `dflashctl status` there")
