"""`launch` on a group: check every member and the network, then start all or none."""

import math
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import CheckFailed, HostError, NotFound, UsageError
from dflashctl.agent.common.messages import (
    ENDED_STATES,
    LaunchResult,
    Link,
    Member,
    RunSpec,
    RunStatus,
)
from dflashctl.agent.common.requests import LaunchRequest
from dflashctl.agent.health.startup import start_state
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.host.proxmox.pct import Frozen
from dflashctl.operations import launch as single
from dflashctl.operations.consent import confirmed
from dflashctl.operations.deploy import DeployOptions
from dflashctl.operations.group.interrupts import HeldCtrlC
from dflashctl.operations.group.members import Answer, each, everywhere, results
from dflashctl.operations.group.releases import deploy_group, require_one_release
from dflashctl.operations.group.verdict import ROOT_CAUSE_TIMEOUT, GroupStatus, is_settled, survey
from dflashctl.operations.launch import LaunchOptions
from dflashctl.operations.smoke import smoke_test
from dflashctl.operations.stop import stop

_UNTOUCHED = "nothing was stopped or started on any member"
_NO_FREE_GPUS = (
    "a group cannot use --need-gpus: its members start together, and each would wait for its own",
    "name the GPUs with --gpus, or pick one member with -H",
)
_POLL = 0.3


def launch_group(hosts: Sequence[Host], options: LaunchOptions) -> LaunchResult:
    """Launch on all members. A KeyboardInterrupt from here says which run they are on."""
    after_ctrl_c = f"{_UNTOUCHED}: all are on their old run"
    try:
        launches, launch_id = _prepare(hosts, options)
        with HeldCtrlC(hosts[0].notice) as ctrl_c:
            answers = _start_all(launches, launch_id, ctrl_c)
            if any(one.error for one in answers):
                # A launch finishes on its host even if the connection to it was lost.
                pairs = zip(hosts, answers, strict=True)
                begun = [h for h, a in pairs if not a.error or isinstance(a.error, ConnectionLost)]
                _stop(begun, launch_id, ctrl_c)
                results(answers, "the members that had started were stopped again")
            tag, queued = launches[hosts[0]]["tag"], options.flags["after"]
            place = "have queued or started" if queued else "are on"
            after_ctrl_c = f"all members {place} the new run of {tag}: see `dflashctl status`"
        return _confirm(launches, launch_id, options)
    except KeyboardInterrupt:
        raise KeyboardInterrupt(after_ctrl_c) from None


def _prepare(
    hosts: Sequence[Host], options: LaunchOptions
) -> tuple[dict[Host, LaunchRequest], str]:
    """Return each member's request, checked on that member, and the id of the launch."""
    if options.need_gpus:
        raise UsageError(*_NO_FREE_GPUS)
    launches = _requests(hosts, options)
    if any(request["need_gpus"] for request in launches.values()):  # as an earlier run had
        raise UsageError(*_NO_FREE_GPUS)
    asking = threading.Lock()

    def check(host: Host) -> None:
        def confirm(reason: str) -> bool:
            with asking:
                return options.confirm(f"{host.config.name}: {reason}")

        request = launches[host]
        confirmed(lambda: host.request(requests.CHECK_LAUNCH, request), request, confirm)

    everywhere(hosts, lambda h: smoke_test(h, launches[h], check=lambda: check(h)), _UNTOUCHED)
    members, link = _rendezvous(hosts)
    for host, member in zip(hosts, members, strict=True):
        launches[host]["member"], launches[host]["policy"]["link"] = member, link
    everywhere(hosts, check, _UNTOUCHED)
    return launches, members[0]["launch"]


def _start_all(
    launches: dict[Host, LaunchRequest], launch_id: str, ctrl_c: HeldCtrlC
) -> list[Answer[object]]:
    """Start the run on every member, and once only, however often Ctrl-C cuts the connections."""
    asked: set[Host] = set()

    def start(host: Host) -> object:
        if host in asked:
            with suppress(CheckFailed, UsageError):  # this waits for a launch that is under way
                host.request(requests.CHECK_LAUNCH, launches[host])
            with suppress(NotFound):
                return host.request(requests.LAUNCH_STATUS, launch_id)
        asked.add(host)
        return host.request(requests.LAUNCH, launches[host])

    return ctrl_c.each(list(launches), start)


def _confirm(
    launches: dict[Host, LaunchRequest], launch_id: str, options: LaunchOptions
) -> LaunchResult:
    """Watch the run start. If it fails on a member, stop it on the others."""
    hosts = list(launches)
    status, start = _await_start(hosts, launch_id, options)
    if start != "failed":
        timed_out = options.flags["wait"] and start == "starting"
        return {"status": status, "failed": False, "timed_out": timed_out, "tail": []}
    states = {member["host"]: member.get("state") for member in status["members"]}
    live = [host for host in hosts if states[host.config.name] not in (None, *ENDED_STATES)]
    with HeldCtrlC(hosts[0].notice) as ctrl_c:
        _stop(live, launch_id, ctrl_c)
    blamed = status["blamed"]["host"] if status["blamed"] else None
    culprits = [host for host in hosts if host.config.name == blamed]
    tails = each(culprits, lambda host: host.request(requests.LOG_TAIL, launches[host]["tag"]))
    tail = [line for one in tails for line in one.result or ()]
    after = {member["host"]: member for member in _status(hosts, launch_id)[0]["members"]}
    status["members"] = [m if m["host"] == blamed else after[m["host"]] for m in status["members"]]
    return {"status": status, "failed": True, "timed_out": False, "tail": tail}


def _requests(hosts: Sequence[Host], options: LaunchOptions) -> dict[Host, LaunchRequest]:
    """Build each member's request. The first member decides the tag and the release."""
    launches = {
        host: single.launch_request(host, options) | {"wait": False, "timeout": None}
        for host in hosts
    }
    run, lead = options.from_run, None
    if run is not None:
        [lead] = everywhere(hosts[:1], lambda h: h.request(requests.PAST_RUN, run), _UNTOUCHED)
    release = "" if lead and not options.deploy else _release(hosts, options)
    for request in launches.values():
        request["release"] = release
    if lead:
        _repeat(launches, options, lead)
    else:
        _relaunch(launches, options)
    return launches


def _release(hosts: Sequence[Host], options: LaunchOptions) -> str:
    if options.deploy:
        options.on_deploy(deployed := deploy_group(hosts, DeployOptions()))
        return deployed["release"]
    current = everywhere(hosts, lambda h: h.request(requests.CURRENT_RELEASE, None), _UNTOUCHED)
    hint = "deploy to the whole group first, or add --deploy"
    require_one_release(hosts, [one["release"] for one in current], hint)
    return everywhere(hosts[:1], single.announce_release, _UNTOUCHED)[0]


def _relaunch(launches: dict[Host, LaunchRequest], options: LaunchOptions) -> None:
    """Give each member its own earlier session and GPUs, and the first member's arguments."""
    first, *others = launches
    [lead] = everywhere([first], lambda h: h.request(requests.EARLIER, options.tag), _UNTOUCHED)
    tag = lead["run"]["tag"] if lead["run"] else launches[first]["tag"]

    def relaunch(host: Host) -> None:
        request = launches[host]
        request["tag"], own = tag, lead if host is first else host.request(requests.EARLIER, tag)
        single.keep_place(host, options, request, own)
        if options.same_args or host is first:
            single.keep_arguments(host, options, request, lead["launches"])

    everywhere([first], relaunch, _UNTOUCHED)
    everywhere(others, relaunch, _UNTOUCHED)


def _repeat(launches: dict[Host, LaunchRequest], options: LaunchOptions, lead: RunSpec) -> None:
    """Repeat each member's part in a past run. A new member keeps its own command and session."""
    hosts = list(launches)

    def repeat(host: Host) -> None:
        request = launches[host]
        past = lead.copy()
        if host is not hosts[0]:
            settings, job = host.config.settings, lead.get("job")
            own = settings.jobs.get(job) if job else settings.command
            past["command"] = own or lead["command"]
            past["session"], past["gpus"] = request["session"], None
            if member := lead.get("member"):
                with suppress(NotFound):
                    past = host.request(requests.PAST_RUN, member["launch"])
        single.repeat(host, options, request, past)

    everywhere(hosts, repeat, _UNTOUCHED)


def _rendezvous(hosts: Sequence[Host]) -> tuple[list[Member], Link]:
    """Pick an address of the first member that all members reach, and assign the ranks."""
    first = hosts[0]
    offer = first.request(requests.OFFER_RENDEZVOUS, first.config.settings.address)
    answers = each(hosts, lambda host: host.request(requests.REACH_RENDEZVOUS, offer))
    each([first], lambda host: host.request(requests.CLOSE_RENDEZVOUS, None))  # in any case
    reached = results(answers, _UNTOUCHED)
    address = next(
        (one for one in offer["addresses"] if not any(r[one]["error"] for r in reached)), None
    )
    if not address:
        tried = [one for one in offer["addresses"] if not one.startswith("127.")]
        problems = [
            f"{host.config.name} cannot reach {first.config.name} at {one}:{offer['port']}: "
            f"{found[one]['error']}"
            for one in tried or offer["addresses"]
            for host, found in zip(hosts, reached, strict=True)
            if found[one]["error"]
        ]
        raise HostError(
            "\n".join(problems) or f"{first.config.name} has no IPv4 address",
            f"set `address` under {first.config.name} in hosts.yaml, and let the firewall pass "
            f"all TCP ports between the members\n{_UNTOUCHED}",
        )
    first.notice(f"the group's rendezvous is at {address}:{offer['port']}")
    launch_id = os.urandom(8).hex()
    members: list[Member] = [
        {
            "group": first.config.group or "",
            "launch": launch_id,
            "node_rank": rank,
            "nodes": len(hosts),
            "address": address,
            "port": offer["port"],
            "interface": found[address]["interface"],
        }
        for rank, found in enumerate(reached)
    ]
    return members, {"port": offer["link_port"], "key": os.urandom(32).hex()}


def _status(hosts: Sequence[Host], launch_id: str) -> tuple[GroupStatus, bool, list[Answer[None]]]:
    """Return the group's status, whether any member has made progress, and the frozen members."""
    progressed, frozen = [], list[Answer[None]]()

    def ask(host: Host) -> RunStatus:
        try:
            try:
                answer = host.request(requests.LAUNCH_STATUS, launch_id)
            except ConnectionLost:  # only a new connection tells whether the member is gone
                answer = host.request(requests.LAUNCH_STATUS, launch_id)
        except Frozen as error:
            frozen.append(Answer(host.config.name, None, error))
            raise
        progressed.append(answer["progressed"])
        return answer["status"]

    return survey(hosts, ask), any(progressed), frozen


def _await_start(
    hosts: Sequence[Host], launch_id: str, options: LaunchOptions
) -> tuple[GroupStatus, str]:
    """Return the group's status and how its start went, once a failure's cause shows."""
    deadline = None
    give_up = time.monotonic() + (math.inf if options.timeout is None else options.timeout)
    while True:
        status, progressed, frozen = _status(hosts, launch_id)
        options.on_status(status)
        start = start_state(status, progressed)
        if start != "failed":
            results(frozen, "the run has started on all members, and goes on after the thaw")
        if start == "failed" or any("error" in member for member in status["members"]):
            deadline = deadline or time.monotonic() + ROOT_CAUSE_TIMEOUT
            if is_settled(status) or time.monotonic() > deadline:
                return status, "failed"
        elif start == "started" or not options.flags["wait"] or time.monotonic() > give_up:
            return status, start
        time.sleep(_POLL)


def _stop(hosts: Sequence[Host], launch_id: str, ctrl_c: HeldCtrlC) -> None:
    answers = ctrl_c.each(hosts, lambda host: stop(host, {"launch": launch_id}))
    for one, host in zip(answers, hosts, strict=True):
        if one.error:
            host.notice(f"it may be running, and could not be stopped: {one.error.message}")
