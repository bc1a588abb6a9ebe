"""`launch` on a group: check every member and the way between them, then start all or none."""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

from dflashctl.agent.errors import HostError
from dflashctl.agent.messages import (
    ENDED_STATES,
    LaunchRequest,
    LaunchResult,
    Member,
    Offer,
    ReleaseQuery,
    failed_to_start,
)
from dflashctl.host.connection import Host
from dflashctl.operations import launch as single
from dflashctl.operations import runs
from dflashctl.operations.deploy import DeployOptions
from dflashctl.operations.group.members import each, everywhere, results
from dflashctl.operations.group.releases import deploy, require_one_release
from dflashctl.operations.group.verdict import GroupStatus, is_settled, survey
from dflashctl.operations.launch import Hooks, LaunchOptions

_UNTOUCHED = "nothing was stopped or started on any member"
_POLL = 0.3
_SECONDS_FOR_THE_CAUSE = 10.0


def launch(hosts: Sequence[Host], options: LaunchOptions, hooks: Hooks) -> LaunchResult:
    requests = _requests(hosts, options, hooks)
    for host, member in zip(hosts, _rendezvous(hosts), strict=True):
        requests[host]["member"] = member
    asking = threading.Lock()

    def check(host: Host) -> None:
        def confirm(reason: str) -> bool:
            with asking:
                return hooks.confirm(f"{host.config.name}: {reason}")

        single.ask(host, requests[host] | {"check_only": True}, replace(hooks, confirm=confirm))

    everywhere(hosts, check, _UNTOUCHED)
    quiet = replace(hooks, confirm=lambda _: False, on_status=lambda _: None)
    answers = each(hosts, lambda host: single.start(host, requests[host], quiet))
    tag = requests[hosts[0]]["tag"]
    if any(one.error for one in answers):
        _stop([h for h, one in zip(hosts, answers, strict=True) if one.result], requests)
        results(answers, "the members that had started were stopped again")
    status = _await_start(hosts, tag, options.wait, hooks)
    if not (failed := failed_to_start(status) or any("error" in m for m in status["members"])):
        return {"status": status, "failed": False, "tail": []}
    states = {member["host"]: member.get("state") for member in status["members"]}
    _stop([h for h in hosts if states[h.config.name] not in (None, *ENDED_STATES)], requests)
    blamed = status["blamed"]["host"] if status["blamed"] else None
    tail = next((_tail(host, tag) for host in hosts if host.config.name == blamed), [])
    after = {m["host"]: m for m in survey(hosts, lambda host: runs.status(host, tag))["members"]}
    status["members"] = [m if m["host"] == blamed else after[m["host"]] for m in status["members"]]
    return {"status": status, "failed": failed, "tail": tail}


def _requests(
    hosts: Sequence[Host], options: LaunchOptions, hooks: Hooks
) -> dict[Host, LaunchRequest]:
    """The first member names the tag, and with --from the release."""
    requests = {host: single.launch_request(host, replace(options, wait=False)) for host in hosts}
    first = requests[hosts[0]]

    def lead(host: Host) -> None:
        if options.from_run is not None:
            single.repeat(host, options, first, options.from_run)
        elif not options.deploy:
            first["release"] = single.announce_release(host)

    def place(host: Host) -> None:
        request = requests[host]
        if options.from_run is None:
            single.keep_place(host, options, request)
        else:
            request["command"], request["args"] = first["command"], first["args"]
            request["session"], request["gpus"] = first["session"], first["gpus"]

    if options.deploy:
        hooks.on_deploy(deployed := deploy(hosts, DeployOptions()))
        first["release"] = deployed["release"]
    elif options.from_run is None:
        query = ReleaseQuery(known=None)
        current = everywhere(hosts, lambda h: h.request("current_release", query), _UNTOUCHED)
        hint = "deploy to the whole group first, or add --deploy"
        require_one_release(hosts, [one["release"] for one in current], hint)
    everywhere(hosts[:1], lead, _UNTOUCHED)
    everywhere(hosts, place, _UNTOUCHED)
    for request in requests.values():
        request["tag"], request["release"] = first["tag"], first["release"]
    return requests


def _rendezvous(hosts: Sequence[Host]) -> list[Member]:
    """The first of the first member's addresses that all members reach."""
    first = hosts[0]
    offer: Offer = first.request("offer_rendezvous", first.config.settings.address)
    reached = everywhere(hosts, lambda host: host.request("reach_rendezvous", offer), _UNTOUCHED)
    first.request("close_rendezvous", None)
    address = next((one for one in offer["addresses"] if all(r[one][0] for r in reached)), None)
    if not address:
        tried = [one for one in offer["addresses"] if not one.startswith("127.")]
        problems = [
            f"{host.config.name} cannot reach {first.config.name} at {one}:{offer['port']}: "
            f"{found[one][1]}"
            for one in tried or offer["addresses"]
            for host, found in zip(hosts, reached, strict=True)
            if not found[one][0]
        ]
        raise HostError(
            "\n".join(problems) or f"{first.config.name} has no IPv4 address",
            f"set `address` under {first.config.name} in hosts.yaml, and let the firewall pass "
            f"all TCP ports between the members\n{_UNTOUCHED}",
        )
    first.notice(f"the members meet at {address}:{offer['port']}")
    launch_id = os.urandom(8).hex()
    return [
        {
            "group": first.config.group or "",
            "launch": launch_id,
            "node_rank": rank,
            "nodes": len(hosts),
            "address": address,
            "port": offer["port"],
            "interface": found[address][1],
        }
        for rank, found in enumerate(reached)
    ]


def _await_start(hosts: Sequence[Host], tag: str, wait: bool, hooks: Hooks) -> GroupStatus:
    """With `wait`, until a member shows progress. After a failure, until its cause shows."""
    deadline = None
    while True:
        status = survey(hosts, lambda host: runs.status(host, tag))
        hooks.on_status(status)
        progress = [member.get("progress") for member in status["members"]]
        if failed_to_start(status) or None in progress:
            deadline = deadline or time.monotonic() + _SECONDS_FOR_THE_CAUSE
            if is_settled(status) or time.monotonic() > deadline:
                return status
        elif not wait or status["state"] in ENDED_STATES or any(map(_has_moved, progress)):
            return status
        time.sleep(_POLL)


def _has_moved(progress: dict[str, object] | None) -> bool:
    return bool(progress and (progress["step"] is not None or progress["loss"] is not None))


def _stop(hosts: Sequence[Host], requests: dict[Host, LaunchRequest]) -> None:
    def stop(host: Host) -> None:
        request = requests[host]
        # A launch that only joined the queue must leave the run before it alone.
        queued = runs.status(host, request["tag"])["started"] is None
        runs.stop(host, request["tag"], request["session"], False, queued)

    for one, host in zip(each(hosts, stop), hosts, strict=True):
        if one.error:
            host.notice(f"could not be stopped: {one.error.message}")


def _tail(host: Host, tag: str) -> list[str]:
    from dflashctl.operations.watch import watch, watch_request

    lines: list[str] = []
    request = watch_request(host.config, tag=tag, once=True)
    each([host], lambda host: watch(host, request, lines.extend, lambda _: None))
    return lines
