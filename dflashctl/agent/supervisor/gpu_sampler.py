"""Run nvidia-smi for the supervisor, in a process of its own.

Any call into a stuck driver can block beyond SIGKILL. That process is no descendant of the
supervisor, so neither it nor a stuck nvidia-smi is waited for as a part of the run.
"""

from __future__ import annotations

import os
import select
import socket
from contextlib import suppress

from ..common.errors import DriverError, decode_error, encode_error
from ..common.messages import Place
from ..common.protocol import Channel
from ..health.gpu_watch import Reading
from ..system.detached import fork_detached
from ..system.nvidia import device_number, read_gpus


class GpuSampler:
    def __init__(self, place: Place) -> None:
        """Fork the sampling process. Call this before the supervisor becomes a subreaper."""
        self._socket, theirs = socket.socketpair()
        with theirs:
            fork_detached(lambda: _serve(place), theirs.fileno())
        self._socket.settimeout(1)
        self.busy = self.closed = False

    def ask(self) -> None:
        with suppress(OSError):  # `answer` finds out that the process is gone
            self._socket.send(b"?")
        self.busy = True

    def answer(self, timeout: float = 0) -> Reading | None:
        """Return the reading that was asked for, if it has come, or raise its DriverError."""
        if self.closed or not select.select([self._socket], [], [], timeout)[0]:
            return None
        self.busy = False
        try:
            reply = Channel(self._socket.recv, self._socket.sendall).receive()
        except (OSError, EOFError):
            self.close()
            return None
        if "error" in reply:
            raise decode_error(reply["error"])
        return Reading(gpus=reply["gpus"], devices=reply["devices"])

    def close(self) -> None:
        self._socket.close()
        self.busy, self.closed = False, True


def _serve(place: Place) -> None:
    peer = socket.socket(fileno=0)
    reply: object = None
    while peer.recv(1):
        if not _has_a_stuck_child():  # otherwise one more would get stuck with each reading
            try:
                gpus = read_gpus(place, processes=False)
                reply = Reading(gpus=gpus, devices=list(map(device_number, gpus)))
            except DriverError as error:
                reply = {"error": encode_error(error)}
        Channel(peer.recv, peer.sendall).send(reply)


def _has_a_stuck_child() -> bool:
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
        return True
    return False
