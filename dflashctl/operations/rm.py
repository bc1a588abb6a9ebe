"""`rm`: learn what would go from each host, ask once, and remove it."""

from collections.abc import Callable, Sequence

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, NotFound
from dflashctl.agent.common.requests import Removal, RemovalPlan, RemovalQuery
from dflashctl.agent.common.text import count, size
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import each, everywhere, results


class Removed(RemovalPlan):
    bytes: int
    dry_run: bool


def remove(
    host: Host, query: RemovalQuery, dry_run: bool, confirm: Callable[[Removed], bool]
) -> Removed:
    plan = host.request(requests.PLAN_REMOVAL, query)
    result = _agreed([plan], dry_run, confirm)
    if plan["tags"] and not dry_run:
        host.request(requests.REMOVE, plan["tags"])
    return result


def remove_group(
    hosts: Sequence[Host], query: RemovalQuery, dry_run: bool, confirm: Callable[[Removed], bool]
) -> Removed:
    """Remove nothing unless every member agrees. It is enough that one of them has all the tags."""

    def plan(host: Host) -> RemovalPlan:
        return host.request(requests.PLAN_REMOVAL, query)

    if query["keep_best"]:  # the first member decides for all, since most jobs log only on rank 0
        query = {**query, "keep": query["keep"] + plan(hosts[0])["kept"], "keep_best": None}
    answers = each(hosts, plan)
    if {isinstance(one.error, NotFound) for one in answers} == {True, False}:
        query = {**query, "missing_ok": True}
        answers = each(hosts, plan)
    plans = dict(zip(hosts, results(answers), strict=True))
    result = _agreed(list(plans.values()), dry_run, confirm)
    if not dry_run:
        everywhere(
            [host for host in hosts if plans[host]["tags"]],
            lambda host: host.request(requests.REMOVE, plans[host]["tags"]),
            "other members may have removed theirs",
        )
    return result


def _agreed(plans: list[RemovalPlan], dry_run: bool, confirm: Callable[[Removed], bool]) -> Removed:
    """Add up the plans, and raise unless the user wants them carried out."""
    tags: dict[str, Removal] = {}
    for one in (one for plan in plans for one in plan["tags"]):
        tags.setdefault(one["tag"], {**one, "bytes": 0})["bytes"] += one["bytes"]
    kept = list(dict.fromkeys(tag for plan in plans for tag in plan["kept"]))
    total = sum(one["bytes"] for one in tags.values())
    result = Removed(tags=list(tags.values()), kept=kept, bytes=total, dry_run=dry_run)
    if tags and not dry_run and not confirm(result):
        raise CheckFailed(
            f"nothing was removed: it would delete {count(len(tags), 'tag')} ({size(total)})",
            "to go ahead, answer yes at a terminal, or add --force",
        )
    return result
