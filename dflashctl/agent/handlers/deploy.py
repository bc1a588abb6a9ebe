"""The host's half of `deploy`: say what is missing, then verify, store and activate it."""

from __future__ import annotations

import io
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from ..common import requests
from ..common.errors import CheckFailed, HostError
from ..common.hashing import release_id
from ..common.manifest import Manifest, compare, parents
from ..common.protocol import Channel
from ..common.requests import Bundle, CommitRequest, DeployPlan, DeployRequest, Retention
from ..common.text import count, some
from ..store.context import Context, handles
from ..store.releases import Releases
from ..system.locks import locked, shared
from ..system.paths import require_space
from ..system.processes import Process

_WHOLE = "deploy the whole project: dflashctl deploy"


@handles(requests.PLAN_DEPLOY)
def plan_deploy(context: Context, request: DeployRequest) -> DeployPlan:
    held = context.hold("deploy")
    if request["dry_run"]:
        return _plan(Releases(context.workspace, context.place), request)[0]
    deploy = context.kept["deploy"] = _Deploy(context, request, held)
    return deploy.plan


@handles(requests.COMMIT_DEPLOY)
def commit_deploy(context: Context, request: CommitRequest) -> DeployPlan:
    deploy: _Deploy = context.kept["deploy"]
    try:
        if request["bundle"]:
            deploy.store(request["bundle"])
        if request["activate"]:
            deploy.activate(request)
    except BaseException:
        deploy.close()
        raise
    return deploy.plan


class _Deploy:
    """One deploy, from its plan to its activation. It holds off pruning meanwhile."""

    def __init__(self, context: Context, request: DeployRequest, held: ExitStack) -> None:
        self._context, self._request, self._held = context, request, held
        workspace = context.workspace
        workspace.create(context.place)
        if permission_warning := workspace.permission_warning():
            context.notice(f"warning: {permission_warning}")
        self._releases = Releases(workspace, context.place)
        self._bundle = workspace.inbox / str(os.getpid()) / "bundle"
        self.close = self._held.close
        self._alone = self._held.enter_context(shared(workspace.objects))
        self.plan, self._files = _plan(self._releases, request)
        if missing := self.plan["missing"]:
            self._open_inbox()
            # A pushed bundle and its unpacked files lie side by side for a moment.
            require_space(workspace.root, 2 * sum(self._files[path]["size"] for path in missing))

    def store(self, bundle: Bundle) -> None:
        with ExitStack() as stack:
            channel = self._context.channel
            if bundle["pushed"] is not None:
                _check_arrival(self._bundle, bundle["pushed"], bundle["push_output"])
                channel = Channel(stack.enter_context(self._bundle.open("rb")).read, len)
            chunks = channel.receive_stream()
            source = _Joined(chunks)
            try:
                try:
                    for path in self.plan["missing"]:
                        self._releases.store(path, self._files[path], source.read)
                finally:
                    for _ in chunks:  # the CLI reads no answer before it has sent the rest
                        pass
            except EOFError:
                if bundle["pushed"] is None:
                    raise
                raise HostError("the bundle arrived damaged", "deploy again") from None

    def activate(self, request: CommitRequest) -> None:
        context, releases = self._context, self._releases
        with locked(context.workspace.releases, lambda: context.notice("waiting for a deploy")):
            current = releases.current()
            if (current and current.release) != self.plan["change"]["previous"]:
                # Another deploy has changed the current release, so plan again on top of it.
                self.plan, self._files = _plan(releases, self._request)
            if lost := releases.missing({p: self._files[p] for p in self.plan["missing"]}):
                raise HostError(f"the host has lost {some(lost)}", "deploy again")
            release, base = self.plan["change"]["release"], self.plan["change"]["previous"]
            others = releases.other_authors(base) if base and self._request["overlay"] else []
            if others:
                context.notice(f"the other files are those of {some(others)}, from release {base}")
            releases.save(release, self._files, request["git"], others)
            releases.activate(release)
            releases.hold(release, context)
            self._prune(request["keep"])
        self.close()
        if request["python"]:
            self._warn_of_syntax(request["python"], request)

    def _prune(self, keep: Retention) -> None:
        crowded = len(self._releases.names()) > keep["releases"] or keep["runs"] is not None
        if crowded and self._alone():
            from ..store.pruning import prune

            try:
                if pruned := prune(self._context.workspace, keep):
                    self._context.notice(f"pruned {count(len(pruned), 'old release')}")
            except HostError as error:  # the deploy has succeeded, whatever happens here
                self._context.notice(f"{error.message}: {error.hint}")
            except OSError as error:
                self._context.notice(f"could not prune {error.filename}: {error.strerror}")

    def _warn_of_syntax(self, python: str, request: CommitRequest) -> None:
        changed = set(self.plan["change"]["changed"]) - set(request["unchecked"])
        if sources := {path: self._files[path] for path in changed if path.endswith(".py")}:
            from ..launch.import_check import warn_of_syntax

            warn_of_syntax(self._context, python, sources, request["checked_by"])

    def _open_inbox(self) -> None:
        """Make a folder for a pushed bundle. It goes with this agent, so a late push fails."""
        for leftover in self._context.workspace.inbox.iterdir():
            if leftover.name.isdigit() and not Process.find(int(leftover.name)):
                shutil.rmtree(leftover, ignore_errors=True)
        self._bundle.parent.mkdir(exist_ok=True)
        self._held.callback(shutil.rmtree, self._bundle.parent, ignore_errors=True)
        self.plan["inbox"] = str(self._bundle)


class _Joined:
    """A file-like reader over an iterator of chunks."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk = chunks, io.BytesIO()

    def read(self, size: int) -> bytes:
        if data := self._chunk.read(size):
            return data
        self._chunk = io.BytesIO(next(self._chunks, b""))
        return self._chunk.read(size)


def _plan(releases: Releases, request: DeployRequest) -> tuple[DeployPlan, Manifest]:
    current, sent = releases.current(), request["files"]
    old = releases.manifest(current.release) if current else {}
    if request["overlay"] and not old:
        releases.require_readable_pointer()
        if current:
            raise HostError(f"the files of release {current.release} are not known", _WHOLE)
    files = _lay_over(old, sent, releases) if request["overlay"] else sent
    change = compare(release_id(files), files, current.release if current else None, old)
    plan = DeployPlan(change=change, files=len(files), missing=releases.missing(sent), inbox=None)
    return plan, files


def _lay_over(old: Manifest, sent: Manifest, releases: Releases) -> Manifest:
    files = {**old, **sent}
    if clashes := sorted({folder for path in files for folder in parents(path)} & files.keys()):
        raise CheckFailed(f"{some(clashes)} would be both a file and a folder", _WHOLE)
    if lost := releases.missing({path: old[path] for path in old.keys() - sent.keys()}):
        raise HostError(f"the current release has lost {some(lost)}", _WHOLE)
    return files


def _check_arrival(path: Path, size: int, push_output: str) -> None:
    """Check that the bundle arrived whole, since `pct push` exits 0 when its copy fails."""
    if not path.is_file():
        problem = "the bundle never arrived"
    elif (arrived := path.stat().st_size) != size:
        problem = f"the bundle arrived with {arrived:,} of its {size:,} bytes"
    else:
        return
    raise HostError(
        problem + (f" (pct push: {push_output})" if push_output else ""),
        "the current release is unchanged; check the free space on both sides, and deploy again",
    )
