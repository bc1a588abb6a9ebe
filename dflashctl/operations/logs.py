"""`logs`: a run's whole log, from one host or from each member of a group in turn."""

from collections.abc import Callable, Sequence

from dflashctl.agent.common import requests
from dflashctl.host.connection import Host
from dflashctl.operations.group.members import each, results, with_members
from dflashctl.operations.group.verdict import on_all_members

OnBytes = Callable[[str, bytes], None] | None


class WholeLog(requests.Log):
    text: str | None  # null if `on_bytes` got it


def logs(host: Host, which: requests.Which, on_bytes: OnBytes) -> WholeLog:
    if on_bytes:
        listener = requests.BYTES.to(lambda data: on_bytes(host.config.name, data))
        return {**host.request(requests.LOGS, which, listener), "text": None}
    kept = bytearray()
    found = host.request(requests.LOGS, which, requests.BYTES.to(kept.extend))
    return {**found, "text": kept.decode(errors="replace")}


def group_logs(hosts: Sequence[Host], which: requests.Which, on_bytes: OnBytes) -> WholeLog:
    """Read every member that answers, and only then raise the errors of the others."""
    which = on_all_members(hosts, which)
    found = results([each([host], lambda h: logs(h, which, on_bytes))[0] for host in hosts])
    return with_members(found[0], hosts, found)
