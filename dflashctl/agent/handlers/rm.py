"""The host's half of `rm`. store/tag_files.py says why it can be killed at any moment."""

from __future__ import annotations

import errno
import os
import time
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from ..common import requests
from ..common.errors import CheckFailed, HostError, UsageError
from ..common.files import sync_folder
from ..common.requests import Removal, RemovalPlan, RemovalQuery
from ..common.text import some
from ..common.trees import Meter, delete_tree
from ..health.ranking import ranked
from ..health.removal import empty, finish
from ..launch.caches import mount_points
from ..store import unfinished
from ..store.context import Context, handles
from ..store.owners import respect_owners, tag_holders
from ..store.queue import entries, waiting_launches
from ..store.runs import Run, live_runs, runs_where
from ..store.tag_files import Trash, all_trash, is_removed, logs_by_tag, trash_of
from ..store.tags import find_tags, latest_ids, latest_runs, require_tags
from ..store.workspace import Workspace
from ..system.locks import locked

_SUPERVISOR_TIMEOUT = 10.0


@handles(requests.PLAN_REMOVAL)
def plan_removal(context: Context, query: RemovalQuery) -> RemovalPlan:
    workspace = context.workspace
    find = find_tags if query["missing_ok"] else require_tags
    matched, keep = find(workspace, query["tags"]), find(workspace, query["keep"])
    if metric := query["keep_best"]:
        _require_ended(workspace, [tag for tag in matched if tag not in keep])
        keep += _best(context, matched, metric, query["desc"])
    tags = [tag for tag in matched if tag not in keep]
    _require_ended(workspace, tags)
    _require_no_mount(workspace, tags)
    # `rm` always asks or needs --force, so the owners are named above its one question.
    holders = {"removes": tag_holders(workspace, tags)}
    respect_owners(context, holders, {"force": True, "confirmed": []}, "")
    runs, newest, logs = (
        latest_runs(workspace, tags),
        latest_ids(workspace),
        logs_by_tag(workspace),
    )
    lost = {entry.tag: entry for entry in entries(workspace) if not entry.record["ending"]}
    trash, meter = all_trash(workspace), Meter(mount_points())
    removals: list[Removal] = []
    for tag in tags:
        context.pause(0)
        run, folder = runs.get(tag), workspace.tag_folder(tag)
        # Without a run on record, nothing shows that a folder or a log of that name is ours.
        paths = [folder, *logs[tag], *(one.path for one in trash if one.tag == tag)] if run else []
        last = run or lost.get(tag)
        if last and (any(map(os.path.lexists, paths)) or tag in lost or not is_removed(last)):
            size = meter.measure(*paths)
            removals.append(Removal(tag=tag, run=newest[tag], bytes=size, owner=last.owner))
        if run and folder.is_symlink():
            context.notice(f"{folder} is a link, so what is in {folder.readlink()} stays")
    return {"tags": removals, "kept": [tag for tag in matched if tag in keep]}


@handles(requests.REMOVE)
def remove(context: Context, removals: list[Removal]) -> None:
    workspace, tags = context.workspace, [one["tag"] for one in removals]
    with _no_launch(context):
        _require_ended(workspace, tags)
        _require_no_mount(workspace, tags)
        newest = latest_ids(workspace)
        if again := [one["tag"] for one in removals if newest.get(one["tag"]) != one["run"]]:
            raise CheckFailed(
                f"{some(again)} was launched again meanwhile, so nothing was removed",
                "run this command again",
            )
        for entry in entries(workspace):
            if entry.tag in tags and not entry.record["ending"]:  # it is lost, and may be resumed
                unfinished.discard(workspace, entry.id)
                entry.path.unlink()
        for run in latest_runs(workspace, tags).values():
            _move_to_trash(run, tags)
        sync_folder(workspace.tags)
        logs = logs_by_tag(workspace)
    problems = []
    for trash in _trash_of(workspace, tags):
        empty(trash)
        with _no_launch(context):
            problems.append(finish(context, trash, logs[trash.tag]))
    if problem := next(filter(None, problems), None):
        raise HostError(
            f"could not delete {problem}",
            "the rest is removed; make that path deletable, and run this command again",
        )


def _no_launch(context: Context) -> AbstractContextManager[None]:
    """Hold the workspace's lock of launches, under which each run is queued and started."""
    waiting = partial(context.notice, "waiting for a launch in this workspace to finish")
    return locked(context.workspace.records, waiting)


def _best(context: Context, tags: list[str], metric: str, highest: bool) -> list[str]:
    """Return the tag of the best run, and the best tag by each one's latest run if that differs.

    A later run may have overwritten the best run's outputs, or only evaluated them.
    """
    latest = latest_runs(context.workspace, tags)
    left = {tag for tag, run in latest.items() if not is_removed(run)}
    runs = [r for r in runs_where(context.workspace, lambda r: r.tag in left) if not is_removed(r)]
    ranking = ranked(runs, metric, highest, lambda _: context.pause(0), flag="--keep-best")
    if not (valued := [(run, value) for run, value in ranking if value is not None]):
        raise UsageError(
            f"nothing was removed, since none of these tags has both outputs and a {metric}",
            "name the tags to leave out with --keep",
        )
    best, value = valued[0]
    context.notice(f"{best.tag} has the {'highest' if highest else 'lowest'} {metric}: {value:g}")
    other = next((run.tag for run, _ in valued if run.id == latest[run.tag].id), best.tag)
    if other != best.tag:
        context.notice(f"{best.tag} has run again since, so the best latest run stays too: {other}")
    return [best.tag, other]


def _require_ended(workspace: Workspace, tags: list[str]) -> None:
    # A supervisor stores the curves and calls `notify` after its run reads as ended.
    ending = [run for run in live_runs(workspace) if run.tag in tags and run.outcome()]
    deadline = time.monotonic() + _SUPERVISOR_TIMEOUT
    while any(run.supervisor() for run in ending) and time.monotonic() < deadline:
        time.sleep(0.05)
    # The queue is read first, since a queued launch may become a run meanwhile.
    states = {entry.tag: "queued" for entry in waiting_launches(workspace)}
    states |= {run.tag: "live" for run in live_runs(workspace)}
    if busy := [tag for tag in tags if tag in states]:
        raise CheckFailed(
            f"nothing was removed, since {some([f'{tag} is {states[tag]}' for tag in busy])}",
            f"wait for it, or run `dflashctl stop --tag {busy[0]}`, or add --keep {busy[0]}",
        )


def _require_no_mount(workspace: Workspace, tags: list[str]) -> None:
    parent = workspace.tags.resolve()
    for mount in mount_points():
        if parent in mount.parents and mount.relative_to(parent).parts[0] in tags:
            raise CheckFailed(
                f"nothing was removed, since another file system is mounted at {mount}",
                "unmount it, or leave its tag out with --keep",
            )


def _trash_of(workspace: Workspace, tags: list[str]) -> list[Trash]:
    return [trash for trash in all_trash(workspace) if trash.tag in tags]


def _move_to_trash(run: Run, tags: list[str]) -> None:
    workspace = run.workspace
    folder, trash = workspace.tag_folder(run.tag), trash_of(run).path
    if os.path.lexists(trash) and os.path.lexists(folder):  # it was made again by hand
        delete_tree(folder)
    try:
        _rename(folder, trash)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        # Even a rename may need a new block for the longer name.
        delete_tree(workspace.private / "bytecode")
        for earlier in _trash_of(workspace, tags):
            empty(earlier)
        _rename(folder, trash)


def _rename(folder: Path, trash: Path) -> None:
    if os.path.lexists(trash):
        return
    if os.path.lexists(folder):
        folder.rename(trash)
    else:
        trash.parent.mkdir(exist_ok=True)
        trash.touch()
