"""Decide which run a command means.

A tag means that tag's latest run. No tag means the latest run of the workspace or, for a command
that was given a group, the latest run of that group.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ..common.errors import HostError, NotFound
from ..common.requests import Which
from ..common.text import some
from .context import Context
from .index import Index, Summary, number_of
from .queue import QueuedLaunch, load_launch, waiting_launches
from .runs import Launch, Run, history, runs_where
from .workspace import Workspace

_LAUNCHES_SEARCHED = 20


def latest_run(context: Context, tag: str | None) -> Run | None:
    """Return the last run to have started, if there is one."""
    return next(history(context.workspace, tag, context.place["group"]), None)


def require_run(context: Context, tag: str | None) -> Run:
    """Return the last run to have started, or raise NotFound."""
    if run := latest_run(context, tag):
        return run
    index = Index.of(context.workspace)
    if tags := sorted({run.tag for run in index.known(index.runs)}):
        asked = f"tag {tag}" if tag else f"group {context.place['group']}"
        raise NotFound(f"the {asked} has no run here", f"these tags have runs: {some(tags, 10)}")
    root = context.workspace.root
    raise NotFound(
        f"no run in {root} has a readable record"
        if index.runs
        else f"nothing was launched in {root} yet",
        f"start a run with: dflashctl launch --tag {tag or 'NAME'}",
    )


def run_or_queued(context: Context, tag: str | None) -> Run | QueuedLaunch:
    """Return the latest run while it is live, and after that the queued launch that follows it."""
    workspace, group = context.workspace, context.place["group"]
    newest = next(unstarted(workspace, lambda entry: entry.belongs(tag, group)), None)
    run = latest_run(context, tag)
    if newest and not (run and run.active()):
        if waiting := [one for one in waiting_launches(workspace) if one.belongs(tag, group)]:
            return waiting[0]
        last = newest.refreshed()
        cancelled = isinstance(last, QueuedLaunch) and last.cancelled()
        if not run or (last.number > run.number and not cancelled):
            return last
    return run or require_run(context, tag)


def chosen(context: Context, which: Which) -> Run | QueuedLaunch:
    """Return the run that --run names, or else the one that --tag or its absence means."""
    if not isinstance(which, dict):
        return run_or_queued(context, which)
    named = _ids_named(context.workspace, which["run"])
    if found := named and load_launch(context.workspace, named[0]):
        return found
    hint = "`dflashctl runs` lists their numbers, and a tag follows --tag"
    raise NotFound(f"there is no run {which['run']} here", hint)


def outputs_tag(context: Context, tag: str | None) -> str:
    """Return the tag whose folder is meant. A folder that exists needs no run on record."""
    if tag and context.workspace.tag_folder(tag).is_dir():
        return tag
    return require_run(context, tag).tag


def unstarted(workspace: Workspace, wanted: Callable[[Summary], bool]) -> Iterator[QueuedLaunch]:
    """Yield the wanted launches that were queued and never started, the newest first."""
    index = Index.of(workspace)
    for run_id in index.where(index.queue, wanted):
        entry = QueuedLaunch.load(workspace, run_id)
        if entry and wanted(entry.summary()) and not Run.load(workspace, run_id):
            yield entry


def by_name(workspace: Workspace, name: str) -> Launch:
    """Find a run or a queued launch by its id, number or group launch id, or else by its tag."""
    named = _ids_named(workspace, name) or _ids_where(workspace, lambda one: one.tag == name)
    if not named:
        raise NotFound(f"there is no run or tag {name} here", "`dflashctl runs` lists them")
    found = load_launch(workspace, named[0])
    if not found or not found.spec["command"]:
        raise HostError(
            f"the command of run {number_of(named[0])} is not known, since its record is damaged",
            "name another run, or launch it with its arguments",
        )
    return found


def _ids_named(workspace: Workspace, name: str) -> list[str]:
    index = Index.of(workspace)
    numbered = [one for one in (*index.runs, *index.queue) if name in (one, str(number_of(one)))]
    return numbered or _ids_where(workspace, _of_group_launch(name))


def _ids_where(workspace: Workspace, wanted: Callable[[Summary], bool]) -> list[str]:
    index = Index.of(workspace)
    found = index.where([*index.runs, *index.queue], wanted)
    return [one for one in found if one in index.summaries]


def last_launches(workspace: Workspace, tag: str) -> list[Launch]:
    """Return a tag's last launch of each job, started or not, the newest first."""
    ids = sorted(_ids_where(workspace, lambda one: one.tag == tag), key=number_of, reverse=True)
    found: dict[str | None, Launch] = {}
    for one in (load_launch(workspace, run_id) for run_id in ids[:_LAUNCHES_SEARCHED]):
        cancelled = isinstance(one, QueuedLaunch) and one.cancelled()
        if one and one.spec["command"] and not (cancelled and any(history(workspace, tag))):
            found.setdefault(one.spec.get("job"), one)
    return list(found.values())


def by_group_launch(workspace: Workspace, launch: str) -> Run | QueuedLaunch:
    """Find this host's part in a group's launch."""
    wanted = _of_group_launch(launch)
    # The queue is read first, since a queued launch may become a run meanwhile.
    if found := next(unstarted(workspace, wanted), None) or next(
        runs_where(workspace, wanted), None
    ):
        return found
    raise NotFound("the launch has not reached this host", "see `dflashctl status` there")


def _of_group_launch(launch: str) -> Callable[[Summary], bool]:
    return lambda one: bool(one.member and one.member["launch"] == launch)
