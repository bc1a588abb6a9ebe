"""`launch` on a group: check every member and the way between them, then start all or none."""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from dflashctl.agent.common.errors import HostError, NotFound
from dflashctl.agent.common.messages import (
    ENDED_STATES,
    LaunchRequest,
    LaunchResult,
    Member,
    Offer,
    PastRun,
    ReleaseQuery,
    RunStatus,
)
from dflashctl.agent.health.startup import start_state
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations import launch as single
from dflashctl.operations import runs
from dflashctl.operations.deploy import DeployOptions
from dflashctl.operations.group.members import each, everywhere, results
from dflashctl.operations.group.releases import deploy, require_one_release
from dflashctl.operations.group.verdict import ROOT_CAUSE_TIMEOUT, GroupStatus, is_settled, survey
from dflashctl.operations.launch import Hooks, LaunchOptions
from dflashctl.operations.redaction import Mask

_UNTOUCHED = "nothing was stopped or started on any member"
_POLL = 0.3


def launch(hosts: Sequence[Host], options: LaunchOptions, hooks: Hooks) -> LaunchResult:
    requests = _requests(hosts, options, hooks)
    members = _rendezvous(hosts)
    for host, member in zip(hosts, members, strict=True):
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
    launch_id = members[0]["launch"]
    if any(one.error for one in answers):
        # A launch finishes on its host though the connection to it was lost.
        pairs = zip(hosts, answers, strict=True)
        _stop([h for h, a in pairs if a.result or isinstance(a.error, ConnectionLost)], launch_id)
        results(answers, "the members that had started were stopped again")
    status, failed = _await_start(hosts, launch_id, options.wait, hooks)
    if not failed:
        return {"status": status, "failed": False, "tail": []}
    states = {member["host"]: member.get("state") for member in status["members"]}
    _stop([h for h in hosts if states[h.config.name] not in (None, *ENDED_STATES)], launch_id)
    blamed = status["blamed"]["host"] if status["blamed"] else None
    tail = next((_tail(h, requests[h]["tag"]) for h in hosts if h.config.name == blamed), [])
    after = {member["host"]: member for member in _status(hosts, launch_id)[0]["members"]}
    status["members"] = [m if m["host"] == blamed else after[m["host"]] for m in status["members"]]
    return {"status": status, "failed": True, "tail": tail}


def _requests(
    hosts: Sequence[Host], options: LaunchOptions, hooks: Hooks
) -> dict[Host, LaunchRequest]:
    """The first member names the tag, and with --from the release."""
    requests = {host: single.launch_request(host, replace(options, wait=False)) for host in hosts}
    if options.from_run is not None:
        _repeat(requests, options)
        return requests
    first = requests[hosts[0]]
    if options.deploy:
        hooks.on_deploy(deployed := deploy(hosts, DeployOptions()))
        first["release"] = deployed["release"]
    else:
        query = ReleaseQuery(known=None)
        current = everywhere(hosts, lambda h: h.request("current_release", query), _UNTOUCHED)
        hint = "deploy to the whole group first, or add --deploy"
        require_one_release(hosts, [one["release"] for one in current], hint)
        [first["release"]] = everywhere(hosts[:1], single.announce_release, _UNTOUCHED)

    def place(host: Host) -> None:
        requests[host]["tag"], requests[host]["release"] = first["tag"], first["release"]
        single.keep_place(host, options, requests[host])

    everywhere(hosts[:1], place, _UNTOUCHED)
    everywhere(hosts[1:], place, _UNTOUCHED)
    return requests


def _repeat(requests: dict[Host, LaunchRequest], options: LaunchOptions) -> None:
    """Each member repeats its own part. One that had none keeps its own command and place."""
    hosts = list(requests)
    lead: PastRun
    [lead] = everywhere(hosts[:1], lambda h: h.request("past_run", options.from_run), _UNTOUCHED)

    def repeat(host: Host) -> None:
        request = requests[host]
        past = lead.copy()
        if host is not hosts[0]:
            spec = past["spec"] = lead["spec"].copy()
            spec["command"] = host.config.settings.command or spec["command"]
            spec["session"], spec["gpus"] = request["session"], None
            with suppress(NotFound):
                past = host.request("past_run", lead["launch"]) if lead["launch"] else past
        single.repeat(host, options, request, past)

    everywhere(hosts, repeat, _UNTOUCHED)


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


def _status(hosts: Sequence[Host], launch_id: str) -> tuple[GroupStatus, bool]:
    """Return the group's status, and whether any member has made progress."""
    progressed = []

    def ask(host: Host) -> RunStatus:
        answer = host.request("launch_status", launch_id)
        progressed.append(answer["progressed"])
        return Mask(host.config).status(answer["status"])  # type: ignore[no-any-return]

    return survey(hosts, ask), any(progressed)


def _await_start(
    hosts: Sequence[Host], launch_id: str, wait: bool, hooks: Hooks
) -> tuple[GroupStatus, bool]:
    """Return the group's status and whether it failed to start, once a failure's cause shows."""
    deadline = None
    while True:
        status, progressed = _status(hosts, launch_id)
        hooks.on_status(status)
        start = start_state(status, progressed)
        if start == "failed" or any("error" in member for member in status["members"]):
            deadline = deadline or time.monotonic() + ROOT_CAUSE_TIMEOUT
            if is_settled(status) or time.monotonic() > deadline:
                return status, True
        elif start == "started" or not wait:
            return status, False
        time.sleep(_POLL)


def _stop(hosts: Sequence[Host], launch_id: str) -> None:
    answers = each(hosts, lambda host: runs.stop(host, runs.StopOptions(launch=launch_id)))
    for one, host in zip(answers, hosts, strict=True):
        if one.error:
            host.notice(f"it may be running, and could not be stopped: {one.error.message}")


def _tail(host: Host, tag: str) -> list[str]:
    from dflashctl.operations.watch import watch, watch_request

    lines: list[str] = []
    request = watch_request(host.config, tag=tag, once=True)
    each([host], lambda host: watch(host, request, lines.extend, lambda _: None))
    return lines
