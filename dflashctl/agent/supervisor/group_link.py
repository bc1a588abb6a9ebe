"""The connections on which the supervisors of a group tell each other that a member has left.

The first member listens, and passes on what it hears. It greets every connection with the first
half of the run's key, and a member answers with the second half, so a stranger can pose as neither.
Then each end sends its name, and later a line of JSON for a member that has left the run.
"""

from __future__ import annotations

import hmac
import json
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Literal, NamedTuple

from ..common.messages import Link, Member, State

_SECONDS_BETWEEN_TRIES = 0.5
_MAX_STRANGERS = 64
# A peer's kernel answers the probes even while its container is frozen for a backup. A host that
# has rebooted refuses the next one, and one that stays silent is given up after two minutes.
_KEEPALIVE = {socket.TCP_KEEPIDLE: 10, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 11}


class Departure(NamedTuple):
    host: str
    # The state in which its run ended. Without a word, it is "unsupervised" if the connection was
    # closed, as when the supervisor is killed, and "unreachable" if the connection broke.
    how: State | Literal["unsupervised", "unreachable"]


class GroupLink:
    """One supervisor's end of the link. It works only while `keep` is called."""

    def __init__(self, member: Member, host: str, link: Link) -> None:
        self._host, self._first = host, member["node_rank"] == 0
        self._address = (member["address"], link["port"])
        half, key = len(link["key"]) // 2, link["key"].encode()
        self._greeting, self._password = key[:half], key[half:]
        self._missing = member["nodes"] - 1 if self._first else 1  # the peers yet to be met
        self._listener: socket.socket | None = None
        self._peers: list[_Peer] = []
        self._next_try = 0.0
        self.departure: Departure | None = None  # the first member to leave without success

    def keep(self) -> None:
        """Make the connections that are still missing, and take in what has arrived."""
        if self._missing:
            with suppress(OSError):
                self._accept() if self._first else self._connect()
        for peer in self._peers:
            self._read(peer)
        strangers = [peer for peer in self._peers if not peer.trusted]
        for peer in strangers[: -(_MAX_STRANGERS + self._missing)]:
            peer.close()
        self._peers = [peer for peer in self._peers if peer.open]

    def leave(self, state: State, patience: float, cancelled: Callable[[], bool]) -> None:
        """Tell the others how this member's run has ended, even those that have yet to start."""
        self._spread(Departure(self._host, state))
        deadline = time.monotonic() + patience
        self.keep()
        while self._missing and self.departure and time.monotonic() < deadline and not cancelled():
            time.sleep(0.05)
            self.keep()
        for peer in self._peers:
            if peer.trusted:
                peer.send(json.dumps([self._host, state]).encode())
            peer.close()
        if self._listener:
            self._listener.close()

    def _accept(self) -> None:
        if not self._listener:
            both = socket.has_dualstack_ipv6()
            family = socket.AF_INET6 if both else socket.AF_INET
            address = ("", self._address[1])
            self._listener = socket.create_server(address, family=family, dualstack_ipv6=both)
            self._listener.setblocking(False)
        for _ in range(_MAX_STRANGERS):
            self._peers.append(peer := _Peer(self._listener.accept()[0]))
            peer.send(self._greeting)

    def _connect(self) -> None:
        if not self._peers and time.monotonic() > self._next_try:
            try:
                connection = socket.create_connection(self._address, _SECONDS_BETWEEN_TRIES)
            finally:
                self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES
            self._peers.append(_Peer(connection))

    def _read(self, peer: _Peer) -> None:
        for line in peer.lines():
            if not peer.trusted:
                if not hmac.compare_digest(line, self._password if self._first else self._greeting):
                    peer.close()
                    return
                peer.trusted = True
                if not self._first:
                    peer.send(self._password)
                peer.send(json.dumps(self._host).encode())
                if self.departure:
                    peer.send(json.dumps(self.departure).encode())
            elif peer.host is None:
                peer.host = json.loads(line)
                self._missing -= 1
            else:
                departure = Departure(*json.loads(line))
                peer.has_left |= departure.host == peer.host
                self._spread(departure)
        if peer.host is not None and not peer.open and not peer.has_left:
            self._spread(Departure(peer.host, "unreachable" if peer.broke else "unsupervised"))

    def _spread(self, departure: Departure) -> None:
        """Note a departure and pass it on, unless one that is as certain is known already."""
        known = self.departure
        if departure.how == "succeeded" or known == departure:
            return
        if not known or (known.how == "unsupervised" and departure.how != "unsupervised"):
            self.departure = departure
            for peer in self._peers:
                if peer.trusted:
                    peer.send(json.dumps(departure).encode())


class _Peer:
    """A connection that carries short lines, and never blocks."""

    _MAX_LINE = 4096

    def __init__(self, connection: socket.socket) -> None:
        self._socket, self._data = connection, b""
        self.open = True
        self.trusted = self.has_left = self.broke = False
        self.host: str | None = None
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)

    def send(self, line: bytes) -> None:
        with suppress(OSError):  # the next read tells what is wrong
            self._socket.sendall(line + b"\n")

    def lines(self) -> list[bytes]:
        try:
            chunk = self._socket.recv(self._MAX_LINE)
        except BlockingIOError:
            return []
        except OSError:
            chunk, self.broke = b"", True
        *lines, self._data = (self._data + chunk).split(b"\n")
        if not chunk or len(self._data) > self._MAX_LINE:
            self.close()
        return lines

    def close(self) -> None:
        self.open = False
        self._socket.close()
