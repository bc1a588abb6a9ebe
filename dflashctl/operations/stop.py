"""`stop` on one host."""

from collections.abc import Callable

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import NeedsConfirmation
from dflashctl.agent.common.messages import StopResult
from dflashctl.agent.common.requests import StopRequest
from dflashctl.host.connection import Host


def stop(
    host: Host,
    request: StopRequest,
    now: bool = False,
    confirm: Callable[[str], bool] = lambda _: False,
) -> StopResult:
    timeout = 0 if now else host.config.settings.stop_timeout
    while True:
        try:
            return host.request(requests.STOP, request | {"timeout": timeout})
        except NeedsConfirmation as asked:
            if not confirm(asked.message):
                raise
            request["consent"]["confirmed"].append(asked.question)
