"""`status`, `stop` and `watch`: the commands about one run."""

from collections.abc import Callable
from typing import Any

from dflashctl.agent.messages import (
    RunQuery,
    RunStatus,
    StopRequest,
    StopResult,
    WatchRequest,
    WatchResult,
)
from dflashctl.host.connection import Host
from dflashctl.operations.masking import Mask


def status(host: Host, tag: str | None = None) -> RunStatus:
    return Mask(host.config).status(host.request("status", RunQuery(tag=tag)))


def stop(
    host: Host, tag: str | None = None, session: str | None = None, now: bool = False
) -> StopResult:
    timeout = 0 if now else host.config.settings.stop_timeout
    result: StopResult = host.request(
        "stop", StopRequest(tag=tag, session=session, timeout=timeout)
    )
    if result["status"]:
        Mask(host.config).status(result["status"])
    return result


def watch(
    host: Host,
    request: WatchRequest,
    on_lines: Callable[[list[str]], None],
    on_status: Callable[[RunStatus], None],
) -> WatchResult:
    mask = Mask(host.config)

    def on_event(kind: str, data: Any) -> None:
        if kind == "lines":
            on_lines(mask.lines(data))
        else:
            on_status(mask.status(data))

    result: WatchResult = host.request("watch", request, on_event)
    mask.status(result["status"])
    if result["matched"]:
        [result["matched"]] = mask.lines([result["matched"]])
    return result
