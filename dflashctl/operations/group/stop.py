"""`stop` on a group: the whole run, on every member that answers."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from dflashctl.agent.common.errors import HostError, NotFound
from dflashctl.agent.common.messages import StopResult
from dflashctl.agent.common.requests import StopRequest
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import Answer, each, results
from dflashctl.operations.group.verdict import Verdicts
from dflashctl.operations.stop import stop


def stop_group(
    hosts: Sequence[Host],
    request: StopRequest,
    now: bool,
    confirm: Callable[[str], bool] = lambda _: False,
) -> StopResult:
    asking, answer = threading.Lock(), cache(confirm)

    def confirm_once(reason: str) -> bool:
        with asking:
            return answer(reason)

    # Check first. This also connects, so that the members then stop at nearly the same time.
    checked = each(
        hosts, lambda host: stop(host, request | {"check_only": True}, now, confirm_once)
    )
    absent = {one.host: one for one in checked if isinstance(one.error, HostError | NotFound)}
    results([one for one in checked if one.host not in absent], "nothing was stopped on any member")
    verdicts = Verdicts(hosts)

    def stop_one(host: Host) -> StopResult:
        result = stop(host, request, now)
        if result["status"]:
            verdicts.note(host.config.name, result["status"])
        return result

    answers = each([host for host in hosts if host.config.name not in absent], stop_one)
    done = [one.result for one in answers if one.result]
    failed: list[Answer[Any]] = [*absent.values(), *answers]
    results(failed, "the other members were stopped" if done else "")
    return {
        "status": verdicts.combined() if verdicts.answers else None,
        "stopped": any(one["stopped"] for one in done),
        "cancelled": list(dict.fromkeys(tag for one in done for tag in one["cancelled"])),
        "runs": list({run["tag"]: run for one in done[::-1] for run in one["runs"]}.values()),
    }
