"""`stop` on one host."""

from collections.abc import Callable
from functools import partial

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import StopResult
from dflashctl.agent.common.requests import StopRequest
from dflashctl.host.connection import Host
from dflashctl.operations.consent import confirmed


def stop(
    host: Host,
    request: StopRequest,
    now: bool = False,
    confirm: Callable[[str], bool] = lambda _: False,
) -> StopResult:
    timeout = 0 if now else host.config.settings.stop_timeout
    send = partial(host.request, requests.STOP, request | {"timeout": timeout})
    return confirmed(send, request["consent"], confirm) if "consent" in request else send()
