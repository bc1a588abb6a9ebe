"""Find an address and a port where every member of a group can reach the first, for torchrun."""

from __future__ import annotations

import errno
import fcntl
import os
import random
import re
import socket
import struct
import threading
import time
from contextlib import suppress
from pathlib import Path

from ..common import requests
from ..common.errors import HostError
from ..common.requests import Offer, Route
from ..store.context import Context, handles

# Below the kernel's ephemeral ports. Each launch picks anew, so it cannot join an old run.
_PORTS = range(20_000, 29_000)
_SIOCGIFADDR = 0x8915
_TIMEOUT = 4.0


@handles(requests.OFFER_RENDEZVOUS)
def offer_rendezvous(context: Context, address: str | None) -> Offer:
    """Listen on a free port, and send a token to everyone who connects."""
    held = context.hold("rendezvous")
    listener = held.enter_context(_listen())
    held.callback(listener.shutdown, socket.SHUT_RDWR)  # this ends the thread's `accept`
    token = os.urandom(8).hex()

    def answer() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as peer, suppress(OSError):
                    peer.sendall(token.encode())

    threading.Thread(target=answer, daemon=True).start()
    addresses = [address] if address else list(_own_addresses())
    port = listener.getsockname()[1]
    with _listen() as other:
        link_port = other.getsockname()[1]
    return {"addresses": addresses, "port": port, "token": token, "link_port": link_port}


@handles(requests.REACH_RENDEZVOUS)
def reach_rendezvous(context: Context, offer: Offer) -> dict[str, Route]:
    """Try each of the first member's addresses, and return the route to each."""
    interfaces = _own_addresses()
    found = dict.fromkeys(offer["addresses"], Route(error="timed out", interface=None))

    def reach(address: str) -> None:
        try:
            with socket.create_connection((address, offer["port"]), _TIMEOUT) as peer:
                if peer.recv(len(offer["token"]), socket.MSG_WAITALL) != offer["token"].encode():
                    raise ConnectionError("another program answers")
                found[address] = Route(error=None, interface=interfaces.get(peer.getsockname()[0]))
        except OSError as error:
            found[address] = Route(error=error.strerror or str(error), interface=None)

    threads = [threading.Thread(target=reach, args=(one,), daemon=True) for one in found]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _TIMEOUT
    for thread in threads:
        # Once one address works, give the others only a second: a firewall may be dropping them.
        if any(not route["error"] for route in found.values()):
            deadline = min(deadline, time.monotonic() + 1)
        thread.join(max(0, deadline - time.monotonic()))
    return dict(found)


@handles(requests.CLOSE_RENDEZVOUS)
def close_rendezvous(context: Context, _: None) -> None:
    context.hold("rendezvous")


def _listen() -> socket.socket:
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    for port in random.sample(_PORTS, 100):
        try:
            return socket.create_server(("", port), family=family, dualstack_ipv6=both)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise HostError(f"no port from {_PORTS.start} to {_PORTS.stop} is free", "see `ss -ltnp` there")


def _own_addresses() -> dict[str, str]:
    """Map each IPv4 address to its interface, with the default route first and loopback last."""
    routes = Path("/proc/net/route").read_text()
    default = re.findall(r"^(\S+)\s+00000000\s", routes, re.MULTILINE)
    names = [name for _, name in socket.if_nameindex()]
    addresses = {}
    with socket.socket() as probe:
        for name in sorted(names, key=lambda name: (name not in default, name == "lo")):
            with suppress(OSError):
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", os.fsencode(name)))
                addresses[socket.inet_ntoa(answer[20:24])] = name
    return addresses
