"""`watch`: follow a log, and reconnect whenever the connection drops."""

import math
from collections.abc import Callable

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.messages import RunStatus, WatchResult
from dflashctl.agent.common.requests import LogLines, WatchRequest
from dflashctl.host.connection import Host
from dflashctl.operations.reconnect import Reconnector

_MAX_OUTAGE = 15 * 60.0


def watch(
    host: Host,
    request: WatchRequest,
    on_lines: Callable[[str, list[str]], None],
    on_status: Callable[[RunStatus], None],
    abandoned: Callable[[], bool] = lambda: False,
    on_outage: Callable[[HostError], None] = lambda _: None,
) -> WatchResult:
    """Follow one host. It stops reconnecting once `abandoned` returns True."""
    request = {**request, "progress_pattern": host.config.settings.progress_pattern}
    link = Reconnector(host, request["timeout"], math.inf if request["forever"] else _MAX_OUTAGE)
    status: RunStatus | None = None

    def take_lines(data: LogLines) -> None:
        link.heard()
        request["resume"] = data["cursor"]
        if data["lines"]:
            on_lines(host.config.name, data["lines"])

    def take_status(new: RunStatus) -> None:
        nonlocal status
        link.heard()
        on_status(status := new)

    def ask() -> WatchResult:
        request["timeout"] = link.time_left
        listeners = requests.LOG_LINES.to(take_lines), requests.STATUS_CHANGED.to(take_status)
        return host.request(requests.WATCH, request, *listeners)

    def timed_out() -> WatchResult | None:
        return {"status": status, "reason": "timeout", "matched": None} if status else None

    return link.run(ask, timed_out, abandoned, on_outage)
