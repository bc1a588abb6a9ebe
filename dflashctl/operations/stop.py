"""`stop` on one host."""

from dataclasses import dataclass

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import StopResult
from dflashctl.agent.common.requests import StopRequest
from dflashctl.host.connection import Host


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
    return host.request(requests.STOP, request)
