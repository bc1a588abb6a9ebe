"""`plot` on a group."""

from collections.abc import Sequence

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import TagCurves
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import each, results


def group_curves(hosts: Sequence[Host], query: requests.CurvesQuery) -> list[TagCurves]:
    """Return the curves of the member with the most points, since all ranks log the same loss."""
    answers = each(hosts, lambda host: host.request(requests.CURVES, query))
    found = [one.result for one in answers if one.result] or results(answers)
    return max(
        found,
        key=lambda curves: sum(
            len(one["loss"]) + len(one["tokens_per_s"]) + sum(map(len, one["metrics"].values()))
            for one in curves
        ),
    )
