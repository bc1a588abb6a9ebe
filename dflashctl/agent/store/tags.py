"""Decide which tags a command means by a tag, a glob, or the tag of a sweep."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from ..common.errors import NotFound
from ..common.text import some
from .index import Index, number_of
from .queue import QueuedLaunch, load_launch
from .runs import Run
from .workspace import Workspace


def require_tags(
    workspace: Workspace, patterns: Sequence[str], also: Iterable[str] = ()
) -> list[str]:
    """Like `find_tags`, but raise NotFound if one of the patterns matches nothing."""
    known = {**dict.fromkeys(also, ""), **latest_ids(workspace)}
    found: list[str] = []
    for pattern in patterns:
        if not (tags := _matching(workspace, pattern, known)):
            raise _not_found(workspace, pattern, list(known))
        found += tags
    return list(dict.fromkeys(found))


def find_tags(workspace: Workspace, patterns: Sequence[str]) -> list[str]:
    """Return the tags that match, in the order of the patterns and then of their launches."""
    known = latest_ids(workspace)
    return list(dict.fromkeys(tag for one in patterns for tag in _matching(workspace, one, known)))


def latest_ids(workspace: Workspace) -> dict[str, str]:
    """Return the id of each tag's newest launch, queued or started. The oldest tag is first."""
    index = Index.of(workspace)
    ids = sorted(index.summaries.keys() & {*index.runs, *index.queue}, key=number_of)
    return {index.summaries[one].tag: one for one in ids}


def latest_runs(workspace: Workspace, tags: Iterable[str]) -> dict[str, Run]:
    """Return the last run to have started, for each of these tags that has one."""
    ids = _latest_run_ids(workspace)
    return {tag: run for tag in tags if tag in ids and (run := Run.load(workspace, ids[tag]))}


def shown_ids(workspace: Workspace, tags: Iterable[str]) -> Iterator[str]:
    """Yield each tag's latest run, or the launch that was queued after it and not cancelled."""
    newest, ran = latest_ids(workspace), _latest_run_ids(workspace)
    for tag in filter(newest.__contains__, tags):
        run = ran.get(tag, newest[tag])
        later = None if run == newest[tag] else load_launch(workspace, newest[tag])
        yield later.id if isinstance(later, QueuedLaunch) and not later.cancelled() else run


def sweep_tags(workspace: Workspace, sweep: str) -> list[str]:
    return _of_a_sweep(workspace, sweep, latest_ids(workspace))


def _latest_run_ids(workspace: Workspace) -> dict[str, str]:
    index = Index.of(workspace)
    return {known.tag: one for one in index.runs[::-1] if (known := index.summaries.get(one))}


def _matching(workspace: Workspace, pattern: str, known: dict[str, str]) -> list[str]:
    if pattern in known:
        return [pattern]
    tags = [tag for tag in known if fnmatchcase(tag, pattern)]
    return tags or _of_a_sweep(workspace, pattern, known)


def _of_a_sweep(workspace: Workspace, sweep: str, known: dict[str, str]) -> list[str]:
    alike = (one for tag, one in known.items() if one and tag.startswith(f"{sweep}-"))
    launches = filter(None, (load_launch(workspace, one) for one in alike))
    return [one.tag for one in launches if (t := one.spec.get("trial")) and t["sweep"] == sweep]


def _not_found(workspace: Workspace, pattern: str, tags: list[str]) -> NotFound:
    is_glob = bool(set("*?[") & set(pattern))
    if not tags:
        start = f"start a run with: dflashctl launch --tag {'NAME' if is_glob else pattern}"
        return NotFound(f"nothing was launched in {workspace.root} yet", start)
    hint = f"these tags have runs: {some(sorted(tags), 10)}"
    if is_glob:
        return NotFound(f"no tag here matches {pattern}", hint)
    if alike := [tag for tag in tags if tag.startswith(f"{pattern}-")]:
        hint = f"write '{pattern}-*', in quotes, for {some(alike)}"
    return NotFound(f"the tag {pattern} has no run here", hint)
