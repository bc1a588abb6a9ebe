"""The host's half of `releases`, `rollback` and `diff`."""

from __future__ import annotations

import time
from contextlib import suppress

from ..common import requests
from ..common.errors import HostError, NotFound, UsageError
from ..common.manifest import compare
from ..common.messages import ReleaseInfo, RolledBack, RunSpec
from ..common.placeholders import without_secrets
from ..common.requests import CurrentRelease, NamedManifest, RollbackRequest
from ..common.text import some
from ..store.context import Context, handles
from ..store.index import Index, Summary
from ..store.lookup import chosen, last_launches, latest_run
from ..store.queue import waiting_launches
from ..store.releases import Current, Releases
from ..store.runs import Launch
from ..store.workspace import Workspace
from ..system.locks import locked

_MIN_PREFIX_LENGTH = 4


@handles(requests.CURRENT_RELEASE)
def current_release(context: Context, known: str | None) -> CurrentRelease:
    current = _current(context)
    stored = Releases(context.workspace, context.place)
    stored.hold(current.release, context)
    files = None if current.release == known else stored.manifest(current.release)
    return {"release": current.release, "age": time.time() - current.activated, "files": files}


@handles(requests.RELEASES)
def releases(context: Context, limit: int) -> list[ReleaseInfo]:
    stored = Releases(context.workspace, context.place)
    current = stored.current()
    tags: dict[str, set[str]] = {}
    for user in _users(context.workspace):
        tags.setdefault(user.release, set()).add(user.tag)
    return [
        {
            "release": name,
            "current": bool(current and current.release == name),
            "created": record["created"],
            "files": len(record["files"]),
            "bytes": sum(entry["size"] for entry in record["files"].values()),
            "git": record["git"],
            "tags": sorted(tags.get(name, ())),
        }
        for name in stored.names()[:limit]
        if (record := stored.record(name))
    ]


@handles(requests.ROLLBACK)
def rollback(context: Context, request: RollbackRequest) -> RolledBack:
    workspace, stored = context.workspace, Releases(context.workspace, context.place)
    if not workspace.releases.is_dir():
        _current(context)
    # Pruning takes this lock too.
    with locked(workspace.releases, lambda: context.notice("waiting for a deploy")):
        wanted = request["release"]
        # A release that is named also replaces a damaged pointer.
        current = stored.current() if wanted else _current(context)
        previous = current.release if current else None
        release = _find(context, wanted) if wanted else next(iter(stored.earlier()), None)
        if not release:
            raise UsageError(
                f"there is no release before {previous} to go back to",
                "name one of `dflashctl releases`, or a tag: dflashctl rollback RELEASE",
            )
        old, files = stored.manifest(previous) if previous else {}, stored.verified(release)
        if not request["dry_run"]:
            stored.activate(release, rolling_back=True)
        record = stored.record(release)
    return {**compare(release, files, previous, old), "git": record["git"] if record else None}


@handles(requests.MANIFEST)
def manifest(context: Context, name: str | None) -> NamedManifest:
    run = _run_named(context, name) if name else None
    if run:
        release = run["release"]
    else:
        release = _current(context).release if name is None else _find(context, name)
    if not (files := Releases(context.workspace, context.place).manifest(release)):
        raise HostError(f"the files of release {release} are not known", "name another release")
    return {"release": release, "files": files, "run": run}


@handles(requests.CONTENTS)
def contents(context: Context, hashes: list[str]) -> None:
    for digest in hashes:
        context.channel.send((context.workspace.objects / digest).read_bytes())


def _current(context: Context) -> Current:
    stored = Releases(context.workspace, context.place)
    if current := stored.current():
        return current
    stored.require_readable_pointer()
    raise UsageError(
        f"nothing is deployed in {context.workspace.root} yet",
        "run `dflashctl deploy` first, or add --deploy",
    )


def _find(context: Context, name: str) -> str:
    """Resolve a release id, a tag that ran it, the word `current`, or the start of an id."""
    names, users = Releases(context.workspace, context.place).names(), _users(context.workspace)
    if name in names:
        return name
    if release := next((one.release for one in users if one.tag == name), None):
        return release
    if name == "current":
        return _current(context).release
    found = [one for one in names if one.startswith(name.lower())]
    if len(found) == 1 and len(name) >= _MIN_PREFIX_LENGTH:
        return found[0]
    if found:
        raise UsageError(f"{name} is too short to name a release", f"it matches {some(found)}")
    raise NotFound(
        f"there is no release or tag {name} in {context.workspace.root}",
        "`dflashctl releases` lists those that are kept",
    )


def _run_named(context: Context, name: str) -> RunSpec | None:
    """Return a tag's latest run or, if the name can be no release's, the run of that number."""
    workspace = context.workspace
    releases = Releases(workspace).names()
    if name in releases:
        return None
    found: Launch | None = latest_run(context, name) or next(
        iter(last_launches(workspace, name)), None
    )
    if not found and not (
        len(name) >= _MIN_PREFIX_LENGTH and any(r.startswith(name) for r in releases)
    ):
        with suppress(NotFound):
            found = chosen(context, {"run": name})
    if not found or not found.spec["command"]:
        return None
    spec = without_secrets(found.spec)
    spec["gpus"] = found.gpu_ids
    return spec


def _users(workspace: Workspace) -> list[Summary]:
    """Return what uses a release: the runs, the newest first, and then the queue."""
    index = Index.of(workspace)
    return [*index.known(index.runs), *(entry.summary() for entry in waiting_launches(workspace))]
