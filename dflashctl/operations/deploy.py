"""`deploy`: check, send what changed, verify, activate."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import GitState, ReleaseChange
from dflashctl.agent.common.requests import Bundle, CommitRequest, DeployPlan, DeployRequest
from dflashctl.agent.common.text import size
from dflashctl.host.connection import Host
from dflashctl.host.transport import UploadFailed
from dflashctl.operations.background import Background
from dflashctl.operations.check import checked_scan, warnings_on
from dflashctl.project import bundle
from dflashctl.project.checks.faults import Fault
from dflashctl.project.git import git_state

_LARGE_TRANSFER = 10_000_000


@dataclass(frozen=True)
class DeployOptions:
    """With `paths`, only those files are added to the current release."""

    paths: Sequence[Path] = ()
    dry_run: bool = False
    checks: bool = True
    strict: bool = False


class Deployed(ReleaseChange):
    files: int
    bytes_sent: int
    dry_run: bool
    git: GitState | None
    warnings: list[Fault]


def deploy(host: Host, options: DeployOptions) -> Deployed:
    release = LocalRelease(host, options)
    deployment = HostDeploy(host, release)
    deployment.plan(options.dry_run)
    if not options.dry_run:
        deployment.commit(activate=True)
    return deployment.result()


class LocalRelease:
    """The checked files of a release. Warnings and git state are computed in the background."""

    def __init__(self, host: Host, options: DeployOptions) -> None:
        config, self.options = host.config, options
        scanned = checked_scan(host, options.paths, options.checks, options.strict)
        self.files, self.unchecked = scanned.files, sorted(scanned.unchecked)
        self.git = Background(lambda: self._git_state(config.root))
        self.warnings = Background(lambda: warnings_on(config, scanned) if options.checks else [])

    def _git_state(self, root: Path) -> GitState | None:
        state = git_state(root, self.files)
        # Named files are added to a release that may come from any commit.
        return {**state, "dirty": True} if state and self.options.paths else state


class HostDeploy:
    """Deploy a release to one host."""

    _plan: DeployPlan

    def __init__(self, host: Host, release: LocalRelease) -> None:
        self.host, self._release = host, release
        self._bytes_sent = 0
        self._stored = False

    def plan(self, dry_run: bool) -> DeployPlan:
        release = self._release
        request = DeployRequest(
            files=release.files, overlay=bool(release.options.paths), dry_run=dry_run
        )
        self._plan = self.host.request(requests.PLAN_DEPLOY, request)
        return self._plan

    def commit(self, activate: bool) -> None:
        """Send what the host lacks, unless an earlier call did, and optionally activate it."""
        release, settings = self._release, self.host.config.settings
        sent, frames = (None, iter(())) if self._stored or not self._plan["inbox"] else self._send()
        request = CommitRequest(
            bundle=sent,
            activate=activate,
            git=release.git.result(),
            keep={"releases": settings.keep_releases, "runs": settings.keep_runs},
            python=self.host.config.python if release.options.checks else None,
            checked_by=list(sys.version_info[:2]),
            unchecked=release.unchecked,
        )
        self._plan = self.host.request(requests.COMMIT_DEPLOY, request, frames=frames)
        self._stored = True

    def result(self) -> Deployed:
        plan, release = self._plan, self._release
        return {
            **plan["change"],
            "files": plan["files"],
            "bytes_sent": self._bytes_sent,
            "dry_run": release.options.dry_run,
            "git": release.git.result(),
            "warnings": release.warnings.result(),
        }

    def _send(self) -> tuple[Bundle, Iterable[bytes]]:
        """Push the bundle, or else return the frames that are to follow the request."""
        host, paths, inbox = self.host, self._plan["missing"], self._plan["inbox"]
        total = sum(self._release.files[path]["size"] for path in paths)
        if total > _LARGE_TRANSFER:
            host.notice(f"sending {size(total)}")
        if inbox and host.machine.pct and host.config.settings.transfer == "push":
            try:
                with bundle.saved(self._frames()) as file:
                    output = host.machine.pct.push(host.machine.transport, file, inbox)
                return Bundle(pushed=self._bytes_sent, push_output=output), ()
            except UploadFailed as error:
                host.notice(f"cannot push ({error.message}), so using `transfer: stream`")
        return Bundle(pushed=None, push_output=""), self._frames()

    def _frames(self) -> Iterator[bytes]:
        self._bytes_sent = 0
        files, paths = self._release.files, self._plan["missing"]
        for frame in bundle.frames(self.host.config.root, files, paths):
            self._bytes_sent += len(frame)
            yield frame
