"""`status`, `stop`, `runs`, `stacks` and `plot`: one question each about a host's runs."""

from collections.abc import Sequence
from dataclasses import dataclass

from dflashctl.agent.common.messages import (
    CurvesQuery,
    RunQuery,
    RunsQuery,
    RunStatus,
    StacksQuery,
    StacksReport,
    StopRequest,
    StopResult,
    TagCurves,
)
from dflashctl.host.connection import Host
from dflashctl.operations.redaction import Mask

_PLOTTED_POINTS = 2000


def status(host: Host, tag: str | None = None) -> RunStatus:
    result: RunStatus = host.request("status", RunQuery(tag=tag))
    return Mask(host.config).status(result)


@dataclass(frozen=True)
class StopOptions:
    tag: str | None = None
    session: str | None = None
    now: bool = False
    queued: bool = False
    launch: str | None = None


def stop(host: Host, options: StopOptions, check_only: bool = False) -> StopResult:
    request = StopRequest(
        tag=options.tag,
        session=options.session,
        timeout=0 if options.now else host.config.settings.stop_timeout,
        queued=options.queued,
        launch=options.launch,
        check_only=check_only,
    )
    result: StopResult = host.request("stop", request)
    if result["status"]:
        Mask(host.config).status(result["status"])
    return result


def history(host: Host, tag: str | None, limit: int) -> list[RunStatus]:
    listed: list[RunStatus] = host.request("runs", RunsQuery(tag=tag, limit=limit))
    return list(map(Mask(host.config).status, listed))


def stacks(host: Host, tag: str | None = None, saved: bool = False) -> StacksReport:
    report: StacksReport = host.request("stacks", StacksQuery(tag=tag, saved=saved))
    return report


def curves(host: Host, tags: Sequence[str] = ()) -> list[TagCurves]:
    query = CurvesQuery(tags=list(dict.fromkeys(tags)), points=_PLOTTED_POINTS)
    found: list[TagCurves] = host.request("curves", query)
    return found
