"""Where the members of a group meet. torchrun does the meeting; this finds an address for it."""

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

from ..common.errors import HostError
from ..common.messages import Offer
from ..store.context import Context

# Below the ports that the kernel hands out. A new one for each launch keeps it from an old run.
_PORTS = range(20_000, 29_000)
_SIOCGIFADDR = 0x8915
_TIMEOUT = 4.0


def offer_rendezvous(context: Context, address: str | None) -> Offer:
    """Listen on a free port, and answer whoever comes with a token."""
    listener = context.kept["listener"] = context.cleanup.enter_context(_listen())
    token = os.urandom(8).hex()

    def answer() -> None:
        with suppress(OSError):
            while True:
                with listener.accept()[0] as peer, suppress(OSError):
                    peer.sendall(token.encode())

    threading.Thread(target=answer, daemon=True).start()
    addresses = [address] if address else list(_own_addresses())
    return {"addresses": addresses, "port": listener.getsockname()[1], "token": token}


def reach_rendezvous(context: Context, offer: Offer) -> dict[str, tuple[bool, str | None]]:
    """For each address: that it leads to the first member and by which interface, or why not."""
    interfaces = _own_addresses()
    found: dict[str, tuple[bool, str | None]] = dict.fromkeys(
        offer["addresses"], (False, "timed out")
    )

    def reach(address: str) -> None:
        try:
            with socket.create_connection((address, offer["port"]), _TIMEOUT) as peer:
                if peer.recv(len(offer["token"]), socket.MSG_WAITALL) == offer["token"].encode():
                    found[address] = True, interfaces.get(peer.getsockname()[0])
                else:
                    found[address] = False, "another program answers"
        except OSError as error:
            found[address] = False, error.strerror or str(error)

    threads = [threading.Thread(target=reach, args=(one,), daemon=True) for one in found]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _TIMEOUT
    for thread in threads:
        # Once one works, another that is silent for a second is behind a firewall.
        if any(reached for reached, _ in found.values()):
            deadline = min(deadline, time.monotonic() + 1)
        thread.join(max(0, deadline - time.monotonic()))
    return dict(found)


def close_rendezvous(context: Context, _: object) -> None:
    with context.kept.pop("listener") as listener:
        listener.shutdown(socket.SHUT_RDWR)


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
    """Each IPv4 address with its interface: that of the default route first, the loopback last."""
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
