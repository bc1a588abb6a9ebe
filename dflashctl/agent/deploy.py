"""The host's half of `deploy`: say what is missing, then verify, store and activate it."""

from __future__ import annotations

import gzip
import os
import shutil
import time
from pathlib import Path
from typing import IO, cast

from .context import Context
from .errors import CheckFailed, HostError, UsageError
from .locks import locked
from .manifest import Manifest, changed_paths, parents, release_id
from .messages import (
    Bundle,
    CommitRequest,
    CurrentRelease,
    DeployPlan,
    DeployRequest,
    ReleaseQuery,
)
from .processes import Process
from .releases import Releases
from .storage import hash_file
from .text import some
from .workspace import Workspace, require_space


def plan_deploy(context: Context, request: DeployRequest) -> DeployPlan:
    plan, files = _plan(Releases(context.workspace), request["files"], request["overlay"])
    if not request["dry_run"]:
        context.workspace.create(context.place)
        if plan["missing"]:
            plan["inbox"] = str(_open_inbox(context))
            # The bundle and its unpacked files lie side by side for a moment.
            require_space(
                context.workspace.root, 2 * sum(files[p]["size"] for p in plan["missing"])
            )
    return plan


def commit_deploy(context: Context, request: CommitRequest) -> DeployPlan:
    releases = Releases(context.workspace)
    if bundle := request["bundle"]:
        path = _bundle_path(context.workspace)
        if bundle["streamed"]:
            with path.open("wb") as file:
                file.writelines(context.channel.receive_file())
        _verify(path, bundle)
        with gzip.open(path) as contents:
            for name in bundle["paths"]:
                releases.store(name, request["files"][name], cast("IO[bytes]", contents))
        shutil.rmtree(path.parent)
    with locked(context.workspace.releases, lambda: context.notice("waiting for another deploy")):
        # Planned again, since another deploy may have moved the release that an overlay lies on.
        plan, files = _plan(releases, request["files"], request["overlay"])
        if plan["missing"]:
            raise HostError(f"the host has lost {some(plan['missing'])}", "deploy again")
        releases.activate(files)
    return plan


def current_release(context: Context, query: ReleaseQuery) -> CurrentRelease:
    releases = Releases(context.workspace)
    current = releases.current()
    if not current:
        raise UsageError(
            f"nothing is deployed in {context.workspace.root} yet",
            "run `dflashctl deploy` first, or add --deploy",
        )
    files = None if current.release == query["known"] else releases.manifest(current.release)
    return {"release": current.release, "age": time.time() - current.activated, "files": files}


def _plan(releases: Releases, sent: Manifest, overlay: bool) -> tuple[DeployPlan, Manifest]:
    current = releases.current()
    old = releases.manifest(current.release) if current else {}
    files = _lay_over(old, sent, releases) if overlay else sent
    plan: DeployPlan = {
        "release": release_id(files),
        "previous": current.release if current else None,
        "files": len(files),
        "changed": changed_paths(old, files),
        "removed": sorted(old.keys() - files.keys()),
        "missing": releases.missing(sent),
        "inbox": None,
    }
    return plan, files


def _lay_over(old: Manifest, sent: Manifest, releases: Releases) -> Manifest:
    files = {**old, **sent}
    whole = "deploy the whole project: dflashctl deploy"
    if clashes := sorted({folder for path in files for folder in parents(path)} & files.keys()):
        raise CheckFailed(f"{some(clashes)} would be both a file and a folder", whole)
    if lost := releases.missing({path: old[path] for path in old.keys() - sent.keys()}):
        raise HostError(f"the current release has lost {some(lost)}", whole)
    return files


def _bundle_path(workspace: Workspace) -> Path:
    return workspace.inbox / str(os.getpid()) / "bundle"


def _open_inbox(context: Context) -> Path:
    """A folder that goes with this agent, so a push that outlives it has nowhere to land."""
    for leftover in context.workspace.inbox.iterdir():
        if leftover.name.isdigit() and not Process.find(int(leftover.name)):
            shutil.rmtree(leftover, ignore_errors=True)
    path = _bundle_path(context.workspace)
    path.parent.mkdir(exist_ok=True)
    context.cleanup.callback(shutil.rmtree, path.parent, ignore_errors=True)
    return path


def _verify(path: Path, bundle: Bundle) -> None:
    """`pct push` exits 0 when its copy fails, so only this check proves one."""
    if not path.is_file():
        problem = "the bundle never arrived"
    elif (arrived := path.stat().st_size) != bundle["size"]:
        problem = f"the bundle arrived with {arrived:,} of its {bundle['size']:,} bytes"
    elif hash_file(path) != bundle["sha256"]:
        problem = "the bundle arrived with the wrong hash"
    else:
        return
    said = f" (pct push: {bundle['push_output']})" if bundle["push_output"] else ""
    raise HostError(
        problem + said,
        "the current release is unchanged; check the free space on both sides, and deploy again",
    )
