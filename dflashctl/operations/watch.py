"""`watch`: follow a log, and reconnect whenever the connection drops."""

import math
import time
from collections.abc import Callable

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import HostError
from dflashctl.agent.common.messages import RunStatus, WatchResult
from dflashctl.agent.common.requests import LogLines, WatchRequest
from dflashctl.agent.common.text import duration
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations.reconnect import Backoff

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
    deadline = math.inf if request["timeout"] is None else time.monotonic() + request["timeout"]
    outage: Backoff | None = None
    status: RunStatus | None = None
    cause = ""

    def end_outage() -> None:
        nonlocal outage
        host.set_deadline(deadline)
        if outage:
            host.notice(f"connected again after {duration(outage.seconds)}")
            outage = None

    def take_lines(data: LogLines) -> None:
        end_outage()
        request["resume"] = data["cursor"]
        if data["lines"]:
            on_lines(host.config.name, data["lines"])

    def take_status(new: RunStatus) -> None:
        nonlocal status
        end_outage()
        on_status(status := new)

    listeners = requests.LOG_LINES.to(take_lines), requests.STATUS_CHANGED.to(take_status)
    # However short the timeout is, the first answer gets the time that it takes to connect.
    host.set_deadline(max(deadline, time.monotonic() + host.config.settings.connect_timeout))
    try:
        while True:
            try:
                return host.request(requests.WATCH, request, *listeners)
            except HostError as error:
                if abandoned() or not (outage or isinstance(error, ConnectionLost)):
                    raise
                summary = error.message.partition("\n")[0]
                if not outage or summary != cause:
                    retrying = time.monotonic() < deadline
                    host.notice(f"{summary}; connecting again" if retrying else summary)
                outage, cause = outage or Backoff(), summary
                on_outage(error)
                delay = outage.delay(error)
                if delay is None or (outage.seconds > _MAX_OUTAGE and not request["forever"]):
                    raise
                time.sleep(max(0, min(delay, deadline - time.monotonic())))
                if time.monotonic() >= deadline:
                    if not status:
                        raise
                    return {"status": status, "reason": "timeout", "matched": None}
                if request["timeout"] is not None:
                    request["timeout"] = deadline - time.monotonic()
    finally:
        host.set_deadline(math.inf)
