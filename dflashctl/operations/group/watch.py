"""`watch` on a group: each member's lines as they come, and one verdict."""

import math
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import DflashctlError, HostError
from dflashctl.agent.common.messages import BAD_STATES, RunStatus, WatchResult
from dflashctl.agent.common.requests import WatchRequest
from dflashctl.host.connection import Host
from dflashctl.operations import watch as single
from dflashctl.operations.group.members import Answer, answer, each
from dflashctl.operations.group.verdict import ROOT_CAUSE_TIMEOUT, Verdicts, is_settled

# After one member has gone wrong, the others get this long to report what they saw.
_GRACE_SECONDS = 3.0


def watch_group(
    hosts: Sequence[Host],
    request: WatchRequest,
    on_lines: Callable[[str, list[str]], None],
    on_status: Callable[[RunStatus], None],
) -> WatchResult:
    events: queue.Queue[tuple[str, str, Any]] = queue.Queue(maxsize=4 * len(hosts))
    over, verdicts = threading.Event(), Verdicts(hosts)

    def put(kind: str, name: str, data: object) -> None:
        while not over.is_set():
            try:
                return events.put((kind, name, data), timeout=0.2)
            except queue.Full:
                continue
        raise HostError("the watch is over")

    def follow(host: Host) -> WatchResult:
        name = host.config.name
        result = single.watch(
            host,
            request,
            partial(put, "lines"),
            lambda status: put("status", name, verdicts.note(name, status)),
            over.is_set,
            lambda error: verdicts.note_outage(name, error),
        )
        verdicts.note(name, result["status"])
        return result

    def work(host: Host) -> None:
        try:
            put("end", host.config.name, answer(host, follow))
        except DflashctlError:
            pass
        except Exception as error:  # noqa: BLE001 - raised where the events are read
            put("crash", host.config.name, error)

    # Use separate connections, which can be closed while a thread is still reading them.
    own_hosts = [Host(host.config, host.notice) for host in hosts]
    try:
        # Some members may have moved on to a queued run, so use the first member's tag.
        if not (request["tag"] or request["log"] or request["forever"]):
            request = _with_latest_tag(own_hosts[0], request)
        for host in own_hosts:
            threading.Thread(target=work, args=(host,), daemon=True).start()
        return _merge(events, verdicts, len(hosts), request, on_lines, on_status)
    finally:
        over.set()
        for host in own_hosts:
            host.disconnect()


def _with_latest_tag(first: Host, request: WatchRequest) -> WatchRequest:
    """Ask for the tag within the watch's timeout, and leave the watch the rest of that time."""
    began, timeout = time.monotonic(), request["timeout"]
    if timeout is not None:
        first.set_deadline(began + max(timeout, first.config.settings.connect_timeout))
    [latest] = each([first], lambda host: host.request(requests.STATUS, None))
    if timeout is not None:
        timeout = max(0, began + timeout - time.monotonic())
    return request | {"tag": latest.result["tag"] if latest.result else None, "timeout": timeout}


def _merge(
    events: "queue.Queue[tuple[str, str, Any]]",
    verdicts: Verdicts,
    members: int,
    request: WatchRequest,
    on_lines: Callable[[str, list[str]], None],
    on_status: Callable[[RunStatus], None],
) -> WatchResult:
    ends: list[WatchResult | None] = []
    matched, went_wrong = None, math.inf
    while len(ends) < members:
        try:
            kind, name, data = events.get(timeout=0.1)
        except queue.Empty:
            kind = ""
        if kind == "crash":
            raise data
        if kind == "lines":
            on_lines(name, data)
        elif kind == "end":
            ends.append(data.result)
            if data.error:
                verdicts.answers[name] = Answer(name, None, data.error)
            elif matched is None:
                matched = data.result["matched"]
        if len(verdicts.answers) < members or request["once"]:
            continue
        status = verdicts.combined()
        if (status["state"] in BAD_STATES or None in ends) and not request["forever"]:
            went_wrong = min(went_wrong, time.monotonic())
            timeout = _GRACE_SECONDS if is_settled(status) else ROOT_CAUSE_TIMEOUT
            if time.monotonic() > went_wrong + timeout:
                break
        elif matched is not None:
            break
        elif kind == "status":
            on_status(status)
    status = verdicts.combined()
    if matched is not None and status["state"] not in BAD_STATES:
        return {"status": status, "reason": "matched", "matched": matched}
    if request["once"]:
        return {"status": status, "reason": "once", "matched": None}
    on_status(status)
    timed_out = any(end and end["reason"] == "timeout" for end in ends)
    if timed_out and status["state"] not in BAD_STATES:
        return {"status": status, "reason": "timeout", "matched": None}
    return {"status": status, "reason": "verdict", "matched": None}
