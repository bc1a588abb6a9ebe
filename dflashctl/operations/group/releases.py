"""`deploy` and `rollback` on a group: ready everywhere before the switch anywhere."""

from collections.abc import Callable, Sequence

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed
from dflashctl.agent.common.messages import RolledBack
from dflashctl.agent.common.requests import RollbackRequest
from dflashctl.host.connection import Host
from dflashctl.operations.deploy import Deployed, DeployOptions, HostDeploy, LocalRelease
from dflashctl.operations.group.members import Answer, each, everywhere, results, with_members

_UNCHANGED = "no member's current release was changed"
_MIXED = "the other members have switched, so `launch` refuses the group until: dflashctl "


def deploy_group(hosts: Sequence[Host], options: DeployOptions) -> Deployed:
    releases: dict[str, LocalRelease] = {}
    deployments = {}
    for host in hosts:
        settings = host.config.settings
        key = repr((settings.files, settings.exclude))
        releases[key] = releases.get(key) or LocalRelease(host, options)
        deployments[host] = HostDeploy(host, releases[key])

    plans = everywhere(hosts, lambda host: deployments[host].plan(dry_run=True), _UNCHANGED)
    require_one_release(
        hosts,
        [plan["release"] for plan in plans],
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
    answers = [Answer(h.config.name, one, None) for h, one in zip(hosts, done, strict=True)]
    return with_members(combined, answers)


def rollback_group(hosts: Sequence[Host], release: str | None, dry_run: bool) -> RolledBack:
    """To the release that the first member would go to."""

    def ask(release: str | None, dry_run: bool) -> Callable[[Host], RolledBack]:
        request = RollbackRequest(release=release, dry_run=dry_run)
        return lambda host: host.request(requests.ROLLBACK, request)

    first = everywhere(hosts[:1], ask(release, dry_run=True), _UNCHANGED)
    target = first[0]["release"]
    answers = each(hosts, ask(target, dry_run=True))
    results(answers, _UNCHANGED)
    if not dry_run:
        answers = each(hosts, ask(target, dry_run=False))
    return with_members(results(answers, f"{_MIXED}rollback {target}")[0], answers)


def require_one_release(hosts: Sequence[Host], releases: Sequence[str], hint: str) -> None:
    if len(set(releases)) > 1:
        pairs = (f"{h.config.name} {one}" for h, one in zip(hosts, releases, strict=True))
        raise CheckFailed(f"the members' releases differ: {', '.join(pairs)}", hint)
