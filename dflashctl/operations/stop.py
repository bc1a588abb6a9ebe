"""`stop` on one host."""

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import StopResult
from dflashctl.agent.common.requests import StopRequest
from dflashctl.host.connection import Host


def stop(host: Host, request: StopRequest, now: bool = False) -> StopResult:
    timeout = 0 if now else host.config.settings.stop_timeout
    return host.request(requests.STOP, request | {"timeout": timeout})
