"""`plot` on a group."""

from collections.abc import Sequence

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import TagCurves
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import each, results


def group_curves(hosts: Sequence[Host], tags: list[str]) -> list[TagCurves]:
    """Ranks report the same loss, if any, so use the member whose log shows the most of it."""
    answers = each(hosts, lambda host: host.request(requests.CURVES, tags))
    found = [one.result for one in answers if one.result] or results(answers)
    return max(found, key=lambda curves: sum(len(one["loss"]) for one in curves))
