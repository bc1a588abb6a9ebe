"""`wait`: follow launches to their ends, and reconnect whenever the connection drops."""

import threading
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import RunStatus
from dflashctl.agent.common.requests import WaitChange, WaitRequest
from dflashctl.agent.common.text import some
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import each, results, with_members
from dflashctl.operations.reconnect import Reconnector

OnStatus = Callable[[str, RunStatus], None]


class Waited(TypedDict):
    runs: list[RunStatus]  # in the order of their launches
    succeeded: bool
    reason: Literal["ended", "timeout"]


def wait(
    host: Host,
    patterns: list[str],
    timeout: float | None,
    on_status: OnStatus,
    abandoned: Callable[[], bool] = lambda: False,
) -> Waited:
    """Call `on_status(host, status)` for each launch at first, and whenever its state changes."""
    link = Reconnector(host, timeout)
    known: dict[str, WaitChange] = {}

    def take(changes: list[WaitChange]) -> None:
        link.heard()
        before = {one["key"]: _state(known.get(one["key"])) for one in changes}
        known.update((one["key"], one) for one in changes)
        for one in changes:
            if _state(one) != before[one["key"]]:
                on_status(host.config.name, one["status"])
        lost = [one for one in changes if one["status"]["state"] == "lost" and not one["final"]]
        if lost:
            tags = some([str(one["status"]["tag"]) for one in lost])
            host.notice(f"waiting to see whether the host resumes {tags}")

    def pending() -> list[str]:
        return [key for key, one in known.items() if not one["final"]]

    def result() -> Waited:
        runs = [one["status"] for one in known.values()]
        succeeded = not pending() and all(run["state"] == "succeeded" for run in runs)
        return {"runs": runs, "succeeded": succeeded, "reason": "timeout" if pending() else "ended"}

    def ask() -> Waited:
        if not known or pending():
            request = WaitRequest(patterns=patterns, runs=pending(), timeout=link.time_left)
            host.request(requests.WAIT, request, requests.WAIT_CHANGED.to(take))
        return result()

    return link.run(ask, lambda: result() if known else None, abandoned)


def wait_group(
    hosts: Sequence[Host], patterns: list[str], timeout: float | None, on_status: OnStatus
) -> Waited:
    """Wait on all members. `runs` has the parts of all of them."""
    over, one_at_a_time = threading.Event(), threading.Lock()

    def tell(host: str, status: RunStatus) -> None:
        with one_at_a_time:
            if not over.is_set():
                on_status(host, status)

    # Use separate connections, which can be closed while a thread is still reading them.
    own_hosts = [Host(host.config, host.notice) for host in hosts]
    try:
        answers = each(own_hosts, lambda host: wait(host, patterns, timeout, tell, over.is_set))
    finally:
        over.set()
        for host in own_hosts:
            host.disconnect()
    ends = results(answers)
    timed_out = any(end["reason"] == "timeout" for end in ends)
    combined = Waited(
        runs=[run for end in ends for run in end["runs"]],
        succeeded=all(end["succeeded"] for end in ends),
        reason="timeout" if timed_out else "ended",
    )
    return with_members(combined, hosts, ends)


def _state(change: WaitChange | None) -> object:
    return change and (
        change["status"]["run"],
        change["status"]["state"],
        change["status"]["restarts"],
    )
