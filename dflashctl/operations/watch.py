"""`watch`: follow a log, over as many connections as it takes."""

import math
import time
from collections.abc import Callable
from typing import Any

from dflashctl.agent.errors import HostError
from dflashctl.agent.messages import RunStatus, WatchRequest, WatchResult
from dflashctl.agent.text import duration
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations.masking import Mask
from dflashctl.operations.reconnect import Backoff

_LONGEST_OUTAGE = 15 * 60.0


def watch(
    host: Host,
    request: WatchRequest,
    on_lines: Callable[[list[str]], None],
    on_status: Callable[[RunStatus], None],
) -> WatchResult:
    request, mask = request.copy(), Mask(host.config)
    deadline = math.inf if request["timeout"] is None else time.monotonic() + request["timeout"]
    outage: Backoff | None = None
    status: RunStatus | None = None

    def on_event(kind: str, data: Any) -> None:
        nonlocal outage, status
        if outage:
            host.notice(f"connected again after {duration(outage.seconds)}")
            outage = None
        if kind == "lines":
            request["resume"] = data["cursor"]
            if data["lines"]:
                on_lines(mask.lines(data["lines"]))
        else:
            on_status(status := mask.status(data))

    while True:
        try:
            result: WatchResult = host.request("watch", request, on_event)
            break
        except HostError as error:
            if not outage:
                if not isinstance(error, ConnectionLost):
                    raise
                outage = Backoff()
                host.notice(f"lost the connection to {host.config.place}; connecting again")
            delay = outage.delay(error)
            if delay is None or (outage.seconds > _LONGEST_OUTAGE and not request["forever"]):
                raise
            host.disconnect()
            time.sleep(max(0, min(delay, deadline - time.monotonic())))
            if time.monotonic() >= deadline:
                if not status:
                    raise
                return {"status": status, "reason": "timeout", "matched": None}
            if request["timeout"] is not None:
                request["timeout"] = deadline - time.monotonic()
    mask.status(result["status"])
    result["matched"] = result["matched"] and mask.text(result["matched"])
    return result
