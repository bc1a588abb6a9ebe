"""Have the host run the `smoke` command on a release that has not passed it yet."""

from collections.abc import Callable

from dflashctl.agent.common import requests
from dflashctl.agent.common.messages import RunStatus
from dflashctl.agent.common.requests import LaunchRequest
from dflashctl.host.connection import Host


def smoke_test(
    host: Host,
    request: LaunchRequest,
    on_status: Callable[[RunStatus], None] = lambda _: None,
    check: Callable[[], None] = lambda: None,
) -> None:
    """Raise SmokeFailed unless the release passes, or has passed before.

    `check` is called before a test that is due, so a refusal or a question comes first.
    """
    if request["smoke"] and host.request(requests.SMOKE_IS_DUE, request):
        check()
        try:
            host.request(requests.SMOKE, request, requests.STATUS_CHANGED.to(on_status))
        except KeyboardInterrupt:
            raise KeyboardInterrupt("the smoke test was ended, and nothing was launched") from None
