"""`top`: every host at once, each on a thread of its own, so that none waits for another."""

import queue
import threading
import time
from collections.abc import Sequence

from dflashctl.agent.common import requests
from dflashctl.agent.common.errors import DflashctlError, HostError
from dflashctl.agent.common.messages import Overview
from dflashctl.config.load import HostConfig
from dflashctl.host.connection import Host
from dflashctl.host.transport import MAY_PROMPT
from dflashctl.operations.reconnect import Backoff


class HostReport(Overview):
    host: str
    place: str
    error: str | None
    hint: str | None


def blank_report(host: HostConfig, error: str | None = None, hint: str | None = None) -> HostReport:
    name, place = host.name, host.place
    return HostReport(
        host=name, place=place, error=error, hint=hint, runs=[], gpus=[], others=[], warnings=[]
    )


def survey(configs: Sequence[HostConfig], follow: bool) -> "queue.Queue[HostReport]":
    """Return a queue of reports: one for each host, or with `follow` one every second."""
    reports: queue.Queue[HostReport] = queue.Queue(maxsize=2 * len(configs))
    for config in configs:
        threading.Thread(target=_poll_host, args=(config, follow, reports), daemon=True).start()
    return reports


def _poll_host(config: HostConfig, follow: bool, reports: "queue.Queue[HostReport]") -> None:
    MAY_PROMPT.set(False)
    outage: Backoff | None = None

    def on_overview(overview: Overview) -> None:
        nonlocal outage
        outage = None
        reports.put({**blank_report(config), **overview})

    host = Host(config, lambda _: None)
    while True:
        try:
            with host:
                listener = requests.OVERVIEW_CHANGED.to(on_overview)
                on_overview(host.request(requests.OVERVIEW, follow, listener))
            return
        except DflashctlError as error:
            reports.put(blank_report(config, error.message, error.hint))
            outage = outage or Backoff()
            delay = outage.delay(error) if follow and isinstance(error, HostError) else None
            if delay is None:
                return
            time.sleep(delay)
        except Exception as error:  # noqa: BLE001 - or `top` would wait for this host for ever
            hint = f"run `dflashctl status -H {config.name}` to see more"
            reports.put(blank_report(config, repr(error), hint))
            return
