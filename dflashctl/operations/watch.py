"""`watch`: follow a log, over as many connections as it takes."""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any

from dflashctl.agent.common.errors import HostError, UsageError
from dflashctl.agent.common.messages import RunStatus, WatchRequest, WatchResult
from dflashctl.agent.common.text import duration
from dflashctl.config.load import HostConfig
from dflashctl.config.values import parse_duration, parse_pattern, parsed
from dflashctl.host.connection import ConnectionLost, Host
from dflashctl.operations.reconnect import Backoff
from dflashctl.operations.redaction import Mask

_MAX_OUTAGE = 15 * 60.0


def watch_request(
    config: HostConfig,
    tag: str | None = None,
    grep: Sequence[str] = (),
    lines: int = 15,
    until: str | None = None,
    timeout: float | str | None = None,
    once: bool = False,
    forever: bool = False,
    log: str | None = None,
) -> WatchRequest:
    if once and forever:
        raise UsageError("--once and --forever exclude each other", "drop one of them")
    return {
        "tag": tag,
        "log": log,
        "grep": [parsed("--grep", parse_pattern, pattern) or "" for pattern in grep],
        "lines": lines,
        "until": parsed("--until", parse_pattern, until),
        "timeout": parsed("--timeout", parse_duration, timeout),
        "once": once,
        "forever": forever,
        "progress_pattern": config.settings.progress_pattern,
        "resume": None,
    }


def watch(
    host: Host,
    request: WatchRequest,
    on_lines: Callable[[list[str]], None],
    on_status: Callable[[RunStatus], None],
    abandoned: Callable[[], bool] = lambda: False,
    on_outage: Callable[[HostError], None] = lambda _: None,
) -> WatchResult:
    """`abandoned` says that nobody waits for it any more, so a lost connection is final."""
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
            if abandoned():
                raise
            if not outage:
                if not isinstance(error, ConnectionLost):
                    raise
                outage = Backoff()
                host.notice(f"lost the connection to {host.config.place}; connecting again")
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
    mask.status(result["status"])
    result["matched"] = result["matched"] and mask.text(result["matched"])
    return result
