"""Make a member of a group wait for the first member's torchrun to end before it restarts."""

from __future__ import annotations

import select
import socket
import time
from contextlib import suppress

from ..common.messages import Member

_SECONDS_BETWEEN_TRIES = 0.5


class MasterLink:
    """An idle connection to the first member's torchrun, which closes when that torchrun ends.

    A member that restarted before then would join the old attempt's store, and fail.
    """

    def __init__(self, member: Member | None) -> None:
        self._address = None
        if member and member["node_rank"]:
            self._address = (member["address"], member["port"])
        self._peer: socket.socket | None = None
        self._next_try = 0.0

    def keep(self) -> None:
        if self._address and not self._peer and time.monotonic() > self._next_try:
            with suppress(OSError):
                self._peer = socket.create_connection(self._address, _SECONDS_BETWEEN_TRIES)
                self._peer.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
                    self._peer.setsockopt(socket.IPPROTO_TCP, option, 10)
            self._next_try = time.monotonic() + _SECONDS_BETWEEN_TRIES

    def held(self) -> str | None:
        """Return what a restart still has to wait for, if anything."""
        if self._peer and not select.select([self._peer], [], [], 0)[0]:
            return "the rendezvous port on the first member"
        if self._peer:
            self._peer.close()
        self._address = self._peer = None
        return None
