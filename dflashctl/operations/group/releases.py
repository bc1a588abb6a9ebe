"""`check`, `deploy` and `rollback` on a group. No member switches until all are ready."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.messages import RolledBack
from dflashctl.agent.common.requests import RollbackRequest
from dflashctl.host.connection import Host
from dflashctl.operations.check import Checked, check
from dflashctl.operations.deploy import Deployed, DeployOptions, HostDeploy, LocalRelease
from dflashctl.operations.group.members import everywhere, with_members
from dflashctl.project.checks.faults import Fault

T = TypeVar("T")

_UNCHANGED = "no member's current release was changed"
_MIXED = "the other members have switched, so `launch` refuses the group until: dflashctl "


def deploy_group(hosts: Sequence[Host], options: DeployOptions) -> Deployed:
    releases = _once_per_release(hosts, lambda host: LocalRelease(host, options))
    deployments = dict(zip(hosts, map(HostDeploy, hosts, releases), strict=True))
    plans = everywhere(hosts, lambda host: deployments[host].plan(dry_run=True), _UNCHANGED)
    require_one_release(
        hosts,
        [plan["change"]["release"] for plan in plans],
        "give the members the same `files` and `exclude`, and deploy the whole project",
    )

    def stage(host: Host) -> None:
        deployments[host].plan(dry_run=False)
        deployments[host].commit(activate=False)

    if not options.dry_run:
        everywhere(hosts, stage, _UNCHANGED)
        everywhere(hosts, lambda host: deployments[host].commit(activate=True), _MIXED + "deploy")
    done = [deployments[host].result() for host in hosts]
    combined = done[0].copy()
    combined["changed"] = sorted({path for one in done for path in one["changed"]})
    combined["removed"] = sorted({path for one in done for path in one["removed"]})
    combined["bytes_sent"] = sum(one["bytes_sent"] for one in done)
    if len({one["previous"] for one in done}) > 1:
        combined["previous"] = None
    combined["warnings"] = _unique_faults(one["warnings"] for one in done)
    return with_members(combined, hosts, done)


def rollback_group(hosts: Sequence[Host], release: str | None, dry_run: bool) -> RolledBack:
    """Roll every member back to the release that the first member would go to."""

    def ask(release: str | None, dry_run: bool) -> Callable[[Host], RolledBack]:
        request = RollbackRequest(release=release, dry_run=dry_run)
        return lambda host: host.request(requests.ROLLBACK, request)

    first = everywhere(hosts[:1], ask(release, dry_run=True), _UNCHANGED)
    target = first[0]["release"]
    done = everywhere(hosts, ask(target, dry_run=True), _UNCHANGED)
    if not dry_run:
        done = everywhere(hosts, ask(target, dry_run=False), f"{_MIXED}rollback {target}")
    return with_members(done[0], hosts, done)


def require_one_release(hosts: Sequence[Host], releases: Sequence[str], hint: str) -> None:
    if len(set(releases)) > 1:
        pairs = (f"{h.config.name} {one}" for h, one in zip(hosts, releases, strict=True))
        raise CheckFailed(f"the members' releases differ: {', '.join(pairs)}", hint)


def check_group(hosts: Sequence[Host], paths: Sequence[Path], strict: bool) -> Checked:
    """Check each member's files. The counts at the top are those of the member with the most."""
    done = _once_per_release(hosts, lambda host: check(host, paths, strict))
    combined = max(done, key=lambda one: one["files"]).copy()
    combined["warnings"] = _unique_faults(one["warnings"] for one in done)
    return with_members(combined, hosts, done)


def _once_per_release(hosts: Sequence[Host], work: Callable[[Host], T]) -> list[T]:
    """Return `work` of each member. Members whose settings check the same files share a call."""
    read_by_checks = {"files", "exclude", "unchecked", "command", "links"}
    configs = (host.config for host in hosts)
    keys = [(one.settings.model_dump_json(include=read_by_checks), *one.secrets) for one in configs]
    done = {key: work(hosts[keys.index(key)]) for key in dict.fromkeys(keys)}
    return [done[key] for key in keys]


def _unique_faults(lists: Iterable[list[Fault]]) -> list[Fault]:
    return list({repr(fault): fault for faults in lists for fault in faults}.values())
