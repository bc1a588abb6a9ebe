"""The host's half of `forward`: connect to ports on this loopback, until the CLI sends None."""

from __future__ import annotations

import os
from contextlib import closing

from ..common import requests
from ..common.errors import UsageError
from ..common.files import read_text
from ..common.requests import ForwardRequest
from ..common.tunnel import Tunnel, network_id
from ..store.context import Context, handles

_LISTEN = "0A"


@handles(requests.FORWARD)
def forward(context: Context, request: ForwardRequest) -> None:
    if request["network"] == network_id() and request["own_ports"]:
        port = request["own_ports"][0]
        raise UsageError(
            f"this host is the machine you are on, so port {port} would lead back to itself",
            f"it needs no forward: start the server, and open localhost:{port}",
        )
    failing: set[int] = set()

    def on_attempt(port: int, error: OSError | None) -> None:
        """Report a failure once, until the port works again: a browser tries many times."""
        if not error:
            failing.discard(port)
        elif port not in failing:
            failing.add(port)
            if isinstance(error, ConnectionRefusedError):
                context.notice(f"nothing listens on port {port} of the host's loopback")
            else:
                reason = os.strerror(error.errno or 0)
                context.notice(f"cannot connect to port {port} of the host's loopback: {reason}")

    with closing(Tunnel(context.channel.send, on_attempt)) as tunnel:
        context.emit(requests.FORWARDING, _listening_ports())
        while frame := context.channel.receive():
            tunnel.receive(frame)


def _listening_ports() -> list[int]:
    """Ask the kernel. A trial connection would use up a server that takes one, like a debugger."""
    tables = read_text("/proc/net/tcp") + read_text("/proc/net/tcp6")
    rows = map(str.split, tables.splitlines())
    return [int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTEN]
